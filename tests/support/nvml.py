"""A stand-in for NVML's calls into the driver."""

from types import SimpleNamespace

import pynvml

GIB = 2**30


def refuse(code):
    """Raise NVML's error for `code`. Unlike a raise statement, this fits in a lambda."""
    raise pynvml.NVMLError(code)


def mig_slice(parent, profile, gib):
    """Describe an empty MIG slice. Put it in `parent.slices`, under its index."""
    total = round(gib * GIB)
    name = f"{parent.name} MIG {profile}"
    return SimpleNamespace(name=name, uuid=f"MIG-{profile}", parent=parent, total=total, free=lambda: total)


def install(monkeypatch):
    """Patch pynvml to show an H100, and return that GPU. Change its fields to change what NVML reports."""
    gpu = SimpleNamespace(
        name="NVIDIA H100 80GB HBM3",
        uuid="GPU-0",
        capability=(9, 0),
        cuda=13000,
        count=1,
        total=80 * GIB,
        free=lambda: 79 * GIB,
        slices=None,  # in MIG mode, the visible slices by their index
        is_privileged=False,  # if so, NVML gives the whole GPU's memory even in MIG mode
    )

    def by_index(index):
        if index >= gpu.count:
            refuse(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        return gpu

    def by_uuid(uuid):
        slices = gpu.slices or {}
        devices = {device.uuid: device for device in (gpu, *slices.values())}
        return devices.get(uuid) or refuse(pynvml.NVML_ERROR_NOT_FOUND)

    def memory(handle):
        if handle is gpu and gpu.slices is not None and not gpu.is_privileged:
            refuse(pynvml.NVML_ERROR_NO_PERMISSION)
        return pynvml.c_nvmlMemory_t(total=handle.total, free=handle.free())

    def whole(handle):
        """Refuse a slice's handle, as the calls do that need the whole GPU."""
        if handle is not gpu:
            refuse(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        return gpu

    def mig_mode(handle):
        mode = int(whole(handle).slices is not None)
        return [mode, mode]  # the current mode and the pending one

    def slice_by_index(handle, index):
        return whole(handle).slices.get(index) or refuse(pynvml.NVML_ERROR_NOT_FOUND)

    calls = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetHandleByIndex": by_index,
        "nvmlDeviceGetHandleByUUID": by_uuid,
        "nvmlDeviceGetName": lambda handle: handle.name,
        "nvmlDeviceGetMemoryInfo": memory,
        "nvmlDeviceGetCudaComputeCapability": lambda handle: whole(handle).capability,
        "nvmlDeviceGetMigMode": mig_mode,
        "nvmlDeviceGetMaxMigDeviceCount": lambda handle: 7,
        "nvmlDeviceGetMigDeviceHandleByIndex": slice_by_index,
        "nvmlDeviceGetDeviceHandleFromMigDeviceHandle": lambda handle: handle.parent,
        "nvmlSystemGetCudaDriverVersion": lambda: gpu.cuda,
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, name, call)
    return gpu
