"""`headtally compile`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from headtally.backends.tensorrt.engine_files import get_engine_directory, get_model_argument
from headtally.cli.options import PrecisionOption, SizeOption, list_images, parse_size
from headtally.cli.terminal import create_progress_bar, print_status
from headtally.files import write_file
from headtally.methods import get_method
from headtally.modelcard import DEFAULT_MODEL, open_model
from headtally.verifier.engine_files import list_verifier_engine_files


def compile(
    model: Annotated[
        str, typer.Argument(help="A shipped model's name, or a model directory.")
    ] = DEFAULT_MODEL,
    output: Annotated[
        Path | None,
        typer.Option(
            help="Write a complete model directory here. By default, engines go next to the model, "
            "or in the cache for a shipped name."
        ),
    ] = None,
    size: SizeOption = None,
    precision: PrecisionOption = "auto",
    images: Annotated[
        Path | None, typer.Option(help="Real images, to compare the engine with FP32 on.")
    ] = None,
    trtexec: Annotated[
        str | None,
        typer.Option(
            metavar="VERSION",
            help="Build nothing: print the trtexec commands for this TensorRT. Needs no GPU.",
        ),
    ] = None,
    verify: Annotated[bool, typer.Option(help="Build the verifier's engines too.")] = True,
) -> None:
    """Build a model's TensorRT engines for this GPU, and check them against FP32."""
    from headtally.backends.tensorrt.trtexec import build_trtexec_command
    from headtally.backends.tensorrt.versions import Version
    from headtally.engines.planning import copy_model, plan_engine_files, resolve_precisions

    fixed_size, source = parse_size(size), open_model(model)
    if fixed_size and not get_method(source.card.method).has_dynamic_size:
        print_status("warning: this model counts patches of one size, so --size changes nothing")
    if trtexec is not None:
        version, selected = Version.parse(trtexec), resolve_precisions(source, precision)[0]
        target = copy_model(source, output) if output else source
        get_engine_directory(target).mkdir(parents=True, exist_ok=True)
        for file in plan_engine_files(target, selected, fixed_size):
            print(build_trtexec_command(file, version))
        for file in list_verifier_engine_files(target) if verify else ():
            write_file(file.graph_path, file.read_graph())
            print(build_trtexec_command(file, version))
        return

    from headtally.engines.compiler import compile_model
    from headtally.engines.verifier_compiler import compile_verifier

    image_paths = list_images(images) if images else []
    files = compile_model(source, output, precision, fixed_size, image_paths, _show_progress)
    for file in files:
        print_status(f"wrote {file.path}")
    target, built = open_model(output or model), files[0].precision
    for file in compile_verifier(target, _show_progress) if verify else ():
        print_status(f"wrote {file.path}")
    precision_flag = "" if target.card.is_drift_acceptable(built) else f" --precision {built}"
    print_status(
        f"to use it: headtally count --model {get_model_argument(target)}{precision_flag} INPUT"
    )


@contextmanager
def _show_progress(name: str) -> Iterator[Callable[[float], None]]:
    print_status(f"building {name}, which can take minutes")
    with create_progress_bar() as bar:
        task = bar.add_task(name, total=None)  # TensorRT 8 reports nothing
        yield lambda fraction: bar.update(task, total=1, completed=fraction)
