"""Make the README's picture: python docs/make_picture.py OUT, after bids_xai --demo OUT."""

import argparse
import io
import shutil
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from bids_xai.outputs.names import GroupFiles
from bids_xai.outputs.tables import read_output_table

PICTURE = Path(__file__).parent / "images" / "person.png"
WIDTH = 1180


def find_median_report(output_directory: Path) -> Path:
    """Return the report of the AD test scan with the median score, to avoid cherry-picking."""
    table = read_output_table(
        GroupFiles.find_all(output_directory)[0].get_table_path("predictions")
    )
    if "simulated" not in table:
        raise SystemExit(
            f"{output_directory} is not the demo's. The README must not show real data."
        )
    rows = table.query("split == 'test' and diagnosis == 'AD'").sort_values("probability_ad")
    return output_directory / f"{rows.participant_id.iloc[len(rows) // 2]}.html"


def take_screenshot(path: Path) -> bytes:
    """Return a PNG screenshot of the report at `path`, down to the bottom of its viewer."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": WIDTH, "height": 2000}, offline=True)
        page.goto(path.resolve().as_uri())
        page.locator("output", has_text="x =").first.wait_for()
        viewer = page.locator(".viewer .film").first.bounding_box()
        height = viewer["y"] + viewer["height"] + 6
        return page.screenshot(clip={"x": 0, "y": 0, "width": WIDTH, "height": height})


def quantise_colours(picture: Image.Image) -> Image.Image:
    """Quantise `picture` to a third of its file size. Reserved grey levels prevent banding."""
    colours = picture.quantize(204, Image.Quantize.MAXCOVERAGE).getpalette()
    greys = [level for level in range(0, 256, 5) for _ in "RGB"]
    palette = Image.new("P", (1, 1))
    palette.putpalette(greys + colours)
    return picture.quantize(palette=palette, dither=Image.Dither.NONE)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    picture = Image.open(
        io.BytesIO(take_screenshot(find_median_report(parser.parse_args().output)))
    )
    PICTURE.parent.mkdir(exist_ok=True)
    quantise_colours(picture.convert("RGB")).save(PICTURE, optimize=True)
    print(PICTURE)
