"""Streams, events and pinning, behind one interface."""

import torch

from kvferry.errors import SettingError
from kvferry_kernels.devices.base import Device
from kvferry_kernels.devices.cpu import CpuDevice
from kvferry_kernels.devices.cuda import CudaDevice


def open_device(device: torch.device) -> Device:
    if device.type == "cuda":
        return CudaDevice(device)
    if device.type == "cpu":
        return CpuDevice()
    raise SettingError(f"kvferry has no fast copy path for {device.type} devices.")
