"""From a command line to a running job. Never imports torch.

Scripts and notebooks find their functions here. Each is imported on demand, so that `tandem --help` stays quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from driver.api.preview import preview as preview
    from driver.api.run import Run as Run
    from driver.api.run import start as start
    from driver.api.sweep import sweep as sweep

_MODULES = {
    "api.run": "Run start",
    "api.sweep": "sweep",
    "api.preview": "preview",
    "slime_api.train": "ExecuteTrainConfig execute_train get_default_wandb_args create_run_id",
    "slime_api.files": "convert_checkpoint fp8_cast_bf16 hf_download_dataset rsync_simple save_to_temp_file",
    "slime_api.machine": """NUM_GPUS_OF_HARDWARE GENERATION_HARDWARE check_has_nvlink exec_command get_bool_env_var
        get_env_enable_infinite_run""",
    "slime_api.options": "dataclass_cli",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'driver' has no attribute {name!r}")
    return getattr(import_module(f"driver.{_HOMES[name]}"), name)
