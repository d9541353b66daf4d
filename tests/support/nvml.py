from types import SimpleNamespace

import pynvml

GIB = 2**30


def install(monkeypatch):
    """Replaces only the calls into the driver's library. Change the card's fields to change what they say."""
    card = SimpleNamespace(name="NVIDIA H100 80GB HBM3", capability=(9, 0), cuda=13000, count=1, free=lambda: 79 * GIB)

    def handle(index):
        if index >= card.count:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        return card

    calls = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetHandleByIndex": handle,
        "nvmlDeviceGetName": lambda handle: handle.name,
        "nvmlDeviceGetMemoryInfo": lambda handle: pynvml.c_nvmlMemory_t(total=80 * GIB, free=handle.free()),
        "nvmlDeviceGetCudaComputeCapability": lambda handle: handle.capability,
        "nvmlSystemGetCudaDriverVersion": lambda: card.cuda,
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, name, call)
    return card
