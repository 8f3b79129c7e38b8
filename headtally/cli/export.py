"""`headtally export`."""

from __future__ import annotations

import ast
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from headtally.cli.options import PrecisionOption, SizeOption, list_images, parse_size
from headtally.cli.terminal import print_status
from headtally.errors import HeadtallyError, require_extra
from headtally.modelcard import LARGE_MODEL, Model, list_shipped_models, open_model
from headtally.targets import Target, export_target

_CHECKPOINT_SUFFIXES = (".pth", ".pt", ".tar", ".ckpt", ".safetensors")


def _create_import_option(description: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(
        *names, help=description, metavar=metavar, rich_help_panel="Importing a network"
    )


def export(
    model: Annotated[
        str,
        typer.Argument(
            help="A shipped model, a model directory or a network's name. To import a network: "
            "package.module:Class, file.py:Class or file.onnx."
        ),
    ],
    output: Annotated[
        Path | None, typer.Option(help="The directory to write. By default, exported/MODEL.")
    ] = None,
    size: SizeOption = None,
    precision: PrecisionOption = "auto",
    images: Annotated[
        Path | None, typer.Option(help="Real images, to check, calibrate and measure drift on.")
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(help="The accepted relative difference in count. By default, 0.001."),
    ] = None,
    target: Annotated[
        Target | None, typer.Option(help="Write this server's files instead of a model directory.")
    ] = None,
    weights: Annotated[
        Path | None, _create_import_option("A .pth or .safetensors checkpoint.")
    ] = None,
    weights_key: Annotated[
        str | None, _create_import_option("The state dict to use, if the checkpoint has several.")
    ] = None,
    argument: Annotated[
        list[str] | None,
        _create_import_option("A constructor argument. Repeatable.", metavar="NAME=VALUE"),
    ] = None,
    preprocess: Annotated[
        str | None,
        _create_import_option("The input that it was trained on.", metavar="imagenet|0-1|0-255"),
    ] = None,
    mean: Annotated[
        str | None, _create_import_option("Subtracted after --preprocess.", metavar="A,B,C")
    ] = None,
    std: Annotated[
        str | None, _create_import_option("The divisors after --mean.", metavar="A,B,C")
    ] = None,
    bgr: Annotated[
        bool, _create_import_option("It takes BGR, as from cv2.imread.", "--bgr")
    ] = False,
    divisor: Annotated[
        float | None, _create_import_option("The factor by which its density was scaled, e.g. 100.")
    ] = None,
    density_output: Annotated[
        str | None,
        _create_import_option("The density map, if it has several outputs.", metavar="INDEX|KEY"),
    ] = None,
    multiple: Annotated[
        int | None, _create_import_option("Pad images with black to a multiple of this.")
    ] = None,
    max_side: Annotated[
        int | None, _create_import_option("Larger images are tiled. By default, 2048.")
    ] = None,
) -> None:
    """Export a model to ONNX or import your own network, and check it against the original."""
    fixed_size = parse_size(size)
    image_paths = list_images(images) if images else []
    import_options = _drop_unset(
        weights=weights,
        weights_key=weights_key,
        arguments=argument and _parse_arguments(argument),
        preprocess=preprocess,
        mean=_parse_numbers("--mean", mean),
        std=_parse_numbers("--std", std),
        bgr=bgr or None,
        divisor=divisor,
        density_output=density_output,
        multiple=multiple,
        max_side=max_side,
    )
    is_directory = model in list_shipped_models() or Path(model).is_dir()
    if not is_directory and model.endswith(_CHECKPOINT_SUFFIXES):
        raise HeadtallyError(
            "a checkpoint needs its network: headtally export package.module:Class --weights "
            f"{model} --preprocess imagenet"
        )
    if is_directory and import_options:
        raise HeadtallyError(
            f"{model} is a complete model, so the options for importing a network do not apply"
        )
    is_onnx = not is_directory and model.lower().endswith(".onnx")
    is_class = not is_directory and not is_onnx and ":" in model
    name = model.rpartition(":")[2] if is_class else Path(model).resolve().name
    name = Path(name).stem if is_onnx else name
    output = output or Path("exported", f"{name}-{target}" if target else name)

    def write_directory(directory: Path) -> Model:
        options = _drop_unset(size=fixed_size, precision=precision, tolerance=tolerance)
        if is_onnx or is_class or import_options:
            with require_extra("train"):
                from headtally.export import import_model
            written = import_model(model, directory, images=image_paths, **options | import_options)
        else:
            images_name = images.resolve().name if images else ""
            written = _export_model(model, directory, image_paths, images_name, **options)
        _print_drift(written)
        return written

    if target is None:
        print_status(f"wrote {output} with {', '.join(write_directory(output).card.variants)}")
        return
    with tempfile.TemporaryDirectory() as scratch:
        is_ready = is_directory and not images and precision == "auto"
        is_ready = is_ready and bool(open_model(model).card.variants)
        source = open_model(model) if is_ready else write_directory(Path(scratch, name))
        export_target(source, target, output, fixed_size)
    print_status(f"wrote {output} for {target}")


def _export_model(
    model: str,
    directory: Path,
    image_paths: Sequence[Path],
    images_name: str,
    precision: str,
    size: tuple[int, int] | None = None,
    **options: Any,
) -> Model:
    """Export a shipped model, a model directory or an untrained network."""
    with require_extra("train"):
        from headtally.export.importing.importer import export_imported_model
        from headtally.export.model_directory import ExportImages, write_model
        from headtally.models import ARCHITECTURES, create
        from headtally.models.serialization import build_model_card, is_imported, load_network

    images = ExportImages.from_paths(image_paths, images_name)
    has_weights = model in (*list_shipped_models(), LARGE_MODEL) or Path(model).is_dir()
    if model in ARCHITECTURES and not has_weights:
        print_status(
            f"{model} ships no weights: this export is untrained, and usable only for timing"
        )
        source, network = None, create(model)
        card = build_model_card(model, network)
    else:
        source = open_model(model)
        if is_imported(source.card):
            return export_imported_model(source, directory, size, precision, images)
        network, card = load_network(source), source.card
    card = replace(card, size=size)
    return write_model(network, card, directory, precision, images, source, **options)


def _print_drift(model: Model) -> None:
    for name, drift in model.card.drift.items():
        consequence = (
            ""
            if model.card.is_drift_acceptable(name)
            else ", so --precision auto will not select it"
        )
        print_status(
            f"{name} drifts {drift.mean:.2%} on {drift.images} images of {drift.data}{consequence}"
        )


def _drop_unset(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _parse_numbers(option: str, text: str | None) -> list[float] | None:
    if text is None:
        return None
    try:
        return [float(each) for each in text.strip("[]()").split(",")]
    except ValueError:
        raise HeadtallyError(f"{option} takes numbers such as 0.5,0.4,0.3, not {text!r}") from None


def _parse_arguments(assignments: Sequence[str]) -> dict[str, Any]:
    """A value is a Python literal, `true`, `false` or `none` in any case, or else text."""
    arguments = {}
    for assignment in assignments:
        name, separator, text = assignment.partition("=")
        if not separator or not name.isidentifier():
            raise HeadtallyError(f"--argument takes NAME=VALUE, not {assignment!r}")
        is_constant = text.lower() in ("true", "false", "none")
        try:
            arguments[name] = ast.literal_eval(text.capitalize() if is_constant else text)
        except (SyntaxError, ValueError):
            arguments[name] = text
    return arguments
