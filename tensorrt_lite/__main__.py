"""`python -m tensorrt_lite info`: what this installation will use."""

import argparse
import platform
import subprocess
import sys
import warnings

import tensorrt_lite as rt
from tensorrt_lite._compiler import disk_cache
from tensorrt_lite._compiler.cpu import toolchain
from tensorrt_lite._compiler.cuda.schedule import has_graphs, has_kernels
from tensorrt_lite._compiler.loops.writer import read_source
from tensorrt_lite._core.config import profiles
from tensorrt_lite._core.scope import current_scope
from tensorrt_lite._runtime import manager
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._runtime.gpu.backend import CuPyBackend
from tensorrt_lite._runtime.gpu.features import CUBLAS, GRAPHS, KERNELS


def _compiler() -> str:
    try:
        command = toolchain.find_compiler()
        toolchain.load([], [read_source("cpu/pool.c")])
        version = subprocess.run([*command, "--version"], capture_output=True, text=True, timeout=60, check=False)
    except (toolchain.BuildError, OSError, subprocess.TimeoutExpired) as error:
        return f"none, so traced functions run op by op on NumPy: {error}"
    return f"{' '.join(command)} ({version.stdout.partition(chr(10))[0]})"


def _print_devices(devices: list[Device], default: Device | None) -> None:
    print("Devices")
    for device in devices:
        print(f"  {device}  {device._backend.description}{'  (default)' if device is default else ''}")
        if isinstance(backend := device._backend, CuPyBackend):
            backend.has_cublas()
            if has_kernels(device, backend):
                has_graphs(device, backend)
            for feature in (CUBLAS, KERNELS, GRAPHS):
                cause = backend.features.problems.get(feature, f"it needs {KERNELS}")
                print(f"         {feature}: {'active' if cause is None else f'off ({cause})'}")
    if problem := manager.find_gpus().problem:
        print(f"  {'Not every' if manager.find_gpus().devices else 'No'} GPU is usable: {problem}")


def info() -> int:
    print(f"tensorrt_lite {rt.__version__} on Python {platform.python_version()}, {platform.platform()}")
    try:
        context, threads = rt.current_context(), toolchain.thread_count()
    except rt.errors.ConfigError as error:
        _print_devices([manager.cpu(0), *manager.gpus().values()], None)
        print(f"The config is invalid. {error}", file=sys.stderr)
        return 1
    _print_devices(rt.devices(), context.device)
    print(f"Fused kernels\n  compiler  {_compiler()}\n  threads   {threads}")
    print(f"  cache     {disk_cache.folder() or f'none: {disk_cache.location()} is not a private, usable folder'}")
    print("Config")
    for key, given in current_scope().settings.given.items():
        print(f"  {key:<15} {getattr(context, key)}  ({given.origin})")
    print(f"Profiles\n  {', '.join(profiles())}")
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tensorrt_lite")
    parser.add_subparsers(dest="command", required=True).add_parser(
        "info", help="print the devices, compiler and config in use, and why a GPU is not usable"
    )
    parser.parse_args()
    # The report says the same, in its place.
    warnings.simplefilter("ignore", rt.errors.PlacementWarning)
    warnings.simplefilter("ignore", rt.errors.PerformanceWarning)
    return info()


if __name__ == "__main__":
    sys.exit(main())
