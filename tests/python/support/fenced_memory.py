"""Runs pytest with unmapped addresses on both sides of every GPU tensor, workspaces included.

    python -m support.fenced_memory start|end [pytest's arguments]

Memory is mapped in pages of 2 MiB, so a tensor can touch only one of its fences. Freeing waits for
the GPU, so no CUDA graph can be captured.
"""

import ctypes
import os
import sys

import pytest
import torch
from cuda.bindings import driver

PAGE = 2**21
FENCE = 2**26
ALIGNMENT = 256


def checked(result):
    status, *values = result
    assert status == driver.CUresult.CUDA_SUCCESS, status
    return values[0] if values else None


def rounded_up(size, unit):
    return -(-size // unit) * unit


def install(edge):
    """Replaces PyTorch's allocator, for as long as the result is kept."""

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
    def allocate(size, device, _stream):
        if size == 0:
            return None
        kind, access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in kind.location, access.location:
            location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = device

        mapped = rounded_up(size, PAGE)
        start = int(checked(driver.cuMemAddressReserve(mapped + 2 * FENCE, PAGE, 0, 0))) + FENCE
        memory = checked(driver.cuMemCreate(mapped, kind, 0))
        checked(driver.cuMemMap(start, mapped, 0, memory, 0))
        checked(driver.cuMemRelease(memory))
        checked(driver.cuMemSetAccess(start, mapped, [access], 1))
        return {"start": start, "end": start + mapped - rounded_up(size, ALIGNMENT)}[edge]

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
    def free(address, size, device, _stream):
        if size == 0:
            return
        torch.cuda.synchronize(device)
        start, mapped = address // PAGE * PAGE, rounded_up(size, PAGE)
        checked(driver.cuMemUnmap(start, mapped))
        checked(driver.cuMemAddressFree(start - FENCE, mapped + 2 * FENCE))

    callbacks = allocate, free
    addresses = [ctypes.cast(callback, ctypes.c_void_p).value for callback in callbacks]
    torch._C._cuda_changeCurrentAllocator(torch._C._cuda_customAllocator(*addresses))
    return callbacks


if __name__ == "__main__":
    kept = install(sys.argv[1])
    status = pytest.main(sys.argv[2:])
    sys.stdout.flush()
    os._exit(status)  # PyTorch would free its last tensors after the callbacks are gone.
