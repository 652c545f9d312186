"""As ``worker_extension_cls``, this lets a test change a server's weights, as a trainer would."""


class Reweighted:
    def scale_final_norm(self, factor):
        self.get_model().model.norm.weight.data.mul_(float(factor))
