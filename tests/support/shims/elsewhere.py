"""As ``worker_extension_cls``, this makes a worker say that it is on another machine."""

from lensvllm.engine.worker import recorder

recorder.machine_id = lambda: "another machine"


class Elsewhere:
    pass
