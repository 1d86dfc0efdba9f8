"""Calls Huawei's own BinFile writer, from the package mindstudio-probe, with no NPU.

The library keeps one configuration per process and has no way to flush: its threads finish their
files as the process exits. So use it from a process of its own, and load it before anything
imports ml_dtypes: each has a private C++ runtime, and in the other order the probe aborts.
"""

import ctypes
import importlib.util
import json
import os
from pathlib import Path

_STRING = "RKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"


def library_path():
    package = importlib.util.find_spec("msprobe")
    return package and Path(package.submodule_search_locations[0], "lib", "libatb_probe_abi1.so")


def _string(text):
    """A libstdc++ string that is good for reading: pointer, length and unused capacity."""
    data = text.encode()
    layout = (ctypes.c_size_t * 4)(ctypes.cast(data, ctypes.c_void_p).value, len(data))
    layout.data = data
    return layout


class Probe:
    def __init__(self, root, task="tensor"):
        config = Path(root, "probe.json")
        settings = {"dump_enable": True, "exec_range": "all", "save_child": True, "filter_level": 0}
        config.write_text(json.dumps({"task": task, **settings}))
        config.chmod(0o600)
        os.environ.update(
            ATB_OUTPUT_DIR=str(root), ATB_DUMP_CONFIG=str(config), ATB_AIT_LOG_LEVEL="3"
        )
        library = ctypes.CDLL(str(library_path()))
        # The first question makes it look for its configuration.
        should_save = library[f"_ZN3atb5Probe16IsTensorNeedSaveERKSt6vectorIlSaIlEE{_STRING}"]
        should_save((ctypes.c_size_t * 3)(), _string(""))
        library["_ZN3atb5Probe12UpdateConfigEv"]()
        self._save = library[f"_ZN3atb5Probe10SaveTensorE{_STRING}S8_S8_PKvmS8_"]

    def saver(self, array, dtype_code, format_code=2):
        """A function that saves `array` under a path such as `0_1/0/0_Op/after/outtensor0.bin`."""
        texts = (format_code, dtype_code, ",".join(map(str, array.shape)))
        head = [_string(str(text)) for text in texts]
        payload = array.ctypes.data_as(ctypes.c_void_p), ctypes.c_uint64(array.nbytes)
        return lambda path: self._save(*head, *payload, _string(path))
