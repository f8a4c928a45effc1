"""Stand-ins that let stock SGLang start where its compiled packages can't load. SGLang itself is not changed.

install_sglang.sh makes every process of SGLang's venv import this file.
"""

import importlib.machinery
import os
import sys
import types
from functools import cache

os.environ["TORCHDYNAMO_DISABLE"] = "1"


class Absent(type):
    """A name of sgl_kernel's. It can be imported and probed for, but no request may come to use it."""

    def __getattr__(cls, name):
        return absent(name)

    def __call__(cls, *_, **__):
        if sys._getframe(1).f_code.co_name != "<module>":
            raise RuntimeError(f"{cls.__name__} has no CPU build")


def absent(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return Absent(name, (), {})


class KernelImporter:
    def find_spec(self, name, *_):
        wanted = name.partition(".")[0] == "sgl_kernel"
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if wanted else None

    def create_module(self, _):
        return None

    def exec_module(self, module):
        module.__getattr__ = absent
        kernels()


@cache
def kernels():
    import torch

    def seeded_noise(seeds, positions, columns):
        """The one kernel that seeded sampling needs: 32 well-mixed bits for each seed, position and token."""
        rows = []
        for seed, position in zip(seeds.view(torch.int64).tolist(), positions.tolist(), strict=True):
            generator = torch.Generator().manual_seed(hash((seed, position)))
            rows.append(torch.randint(2**32, columns.shape, generator=generator))
        return torch.stack(rows).to(torch.uint32)

    library = torch.library.Library("sgl_kernel", "FRAGMENT")
    library.define("murmur_hash32_cpu(Tensor seed, Tensor positions, Tensor cols) -> Tensor")
    library.impl("murmur_hash32_cpu", seeded_noise, "CPU")
    for name in (
        "sigmoid_mul",
        "qk_gemma_rmsnorm",
        "qk_gemma_rmsnorm_with_gate",
        "qkvzba_split_reshape_cat_contiguous",
    ):
        library.define(f"fused_{name}_cpu(Tensor x) -> Tensor")  # The processor of Qwen's images imports these.
    return library


class UnpinnedTorch:
    """torch as SGLang's LoRA code sees it. That code pins host memory, which needs a GPU."""

    def __getattr__(self, name):
        import torch

        found = getattr(torch, name)
        return (
            (lambda *given, pin_memory=False, **more: found(*given, **more)) if name in ("tensor", "zeros") else found
        )


def unpin_lora(module):
    module.torch.Tensor.pin_memory = lambda tensor, *_, **__: tensor
    module.torch = UnpinnedTorch()


def unpin_routes(module):
    module._cuda_host_register = lambda *_, **__: None


UNPIN = dict.fromkeys(("sglang.srt.lora.layers", "sglang.srt.lora.backend.torch_backend"), unpin_lora)
UNPIN["sglang.srt.mem_cache.pool_host.common"] = unpin_routes


class UnpinningImporter:
    def find_spec(self, name, path=None, *_):
        if name not in UNPIN:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        spec.loader.exec_module = lambda module, run=spec.loader.exec_module: (run(module), UNPIN[name](module))
        return spec


sys.meta_path.insert(0, UnpinningImporter())
sys.meta_path.append(KernelImporter())
# This torchvision is built for CUDA, and only this module of it needs its compiled part.
sys.modules["torchvision._meta_registrations"] = types.ModuleType("torchvision._meta_registrations")
