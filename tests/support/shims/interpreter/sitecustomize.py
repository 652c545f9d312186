"""Let a CPU build of vLLM run its Triton kernels, and so the V2 runner, in Triton's interpreter.

vLLM only asks whether Triton has a back end named "cpu". The interpreter never calls it.
This is a sitecustomize so that it also reaches the processes that vLLM spawns.
"""

import os

if os.environ.get("TRITON_INTERPRET") == "1":
    from triton import backends

    class _Driver:
        @staticmethod
        def is_active():
            return False

    class _Compiler:
        @staticmethod
        def supports_target(target):
            return False

    backends.backends["cpu"] = backends.Backend(compiler=_Compiler, driver=_Driver)
