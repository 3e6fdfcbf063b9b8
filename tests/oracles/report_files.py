# mypy: disable-error-code="import-untyped, no-untyped-call"
"""Writes plots, pictures, settings and logs with the real libraries, for `diff` to compare.

Of each format, `a` and `same` have the same content, and `b` has one value moved a little.
"""

import os
import shutil
import time
from pathlib import Path

import numpy as np
import tomli_w
import yaml
from matplotlib import rc_context
from matplotlib.figure import Figure
from PIL import Image, PngImagePlugin
from tensorboardX import SummaryWriter


def write_plots(stem: str, last: float) -> None:
    figure = Figure((1.5, 1))
    left, right = figure.subplots(1, 2)
    left.plot([0, 0.5, last])
    left.set(xticks=[], yticks=[], ylim=(0, 1), title="f")
    right.imshow(np.eye(2))
    right.axis("off")
    # A date is taken from this variable, so that the test need not wait for the clock.
    os.environ["SOURCE_DATE_EPOCH"] = "1700000060" if stem == "same" else "1700000000"
    figure.savefig(f"{stem}.svg")
    with rc_context({"pdf.compression": 1 if stem == "same" else 9, "pdf.fonttype": 42}):
        figure.savefig(f"{stem}.pdf")


def write_pictures(stem: str) -> None:
    pixels = np.zeros((16, 24, 3), np.uint8)
    pixels[:, 8:] = (200, 100, 50)
    if stem == "b":
        pixels[3, 9, 1] += 1
    picture = Image.fromarray(pixels)
    note = PngImagePlugin.PngInfo()
    note.add_text("Creation Time", stem)
    (picture.convert("P", palette=Image.Palette.ADAPTIVE) if stem == "same" else picture).save(
        f"{stem}.png", pnginfo=note
    )

    grey = np.full((16, 24), 100, np.uint8)
    if stem == "b":
        grey[8:, 16:] += 1
    Image.fromarray(grey).save(f"{stem}.jpg", quality=100, progressive=stem == "same", comment=stem)
    picture.convert("CMYK").save(f"inks-{stem}.jpg", quality=100, optimize=stem == "same", comment=stem)
    Image.fromarray(pixels[..., 1].astype(np.uint16) + 256).save(f"deep-{stem}.png", pnginfo=note)
    picture.save(f"moving-{stem}.png", save_all=True, append_images=[Image.new("RGB", (24, 16), len(stem))])


def write_settings(stem: str, rate: float) -> None:
    layers = [4, 8]
    values = {"train": {"rate": rate, "layers": layers, "name": "no"}, "again": layers, "note": "two\nlines"}
    is_same = stem == "same"
    Path(f"{stem}.yaml").write_text(yaml.safe_dump(values, default_flow_style=is_same, sort_keys=is_same))
    Path(f"{stem}.toml").write_text(tomli_w.dumps(values, multiline_strings=is_same))


def write_events(stem: str, loss: float, runtime: float = 1.0) -> None:
    with SummaryWriter(f"{stem}.runs") as writer:
        for step in range(5):
            writer.add_scalar("train/loss", loss if step == 3 else 1.0, step, time.time())
        writer.add_scalar("train/train_runtime", runtime, 5)
        writer.add_histogram("weights", np.arange(9.0), 5, bins="sqrt")
        writer.add_image("picture", np.eye(2), 5, dataformats="HW")
        writer.add_text("note", "hello", 5)
    (written,) = Path(f"{stem}.runs").iterdir()
    shutil.copy(written, f"{stem}.tfevents")
    written.rename(
        written.with_name(f"events.out.tfevents.{1700000000 + len(stem)}.{stem}-host.{len(stem)}.0")
    )


for stem in ["a", "same", "b"]:
    is_changed = stem == "b"
    write_plots(stem, 0.750001 if is_changed else 0.75)
    write_pictures(stem)
    write_settings(stem, float(np.nextafter(0.25, 1)) if is_changed else 0.25)
    write_events(stem, float(np.nextafter(np.float32(0.25), np.float32(1))) if is_changed else 0.25)
write_events("slower", 0.25, runtime=2.0)
