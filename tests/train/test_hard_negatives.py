import runpy

import numpy as np
from PIL import Image

import headtally
from headtally.media.synthetic import draw_crowd
from tests.train.small import RECIPES

script = runpy.run_path(str(RECIPES.parent / "hard_negatives.py"))


def test_only_views_with_false_positives_are_added_to_the_images(tmp_path):
    (source := tmp_path / "source").mkdir()
    Image.fromarray(draw_crowd(400, 300)).save(source / "mural.png")
    Image.fromarray(np.full((300, 400, 3), 120, np.uint8)).save(source / "wall.png")
    script["mine_hard_negatives"](source, tmp_path / "hard", tries=12)
    views = sorted((tmp_path / "hard").glob("mural-view-*.jpg"))
    others = {path.name for path in (tmp_path / "hard").iterdir() if path not in views}
    assert others == {"mural.png", "wall.png"}
    assert 1 <= len(views) <= 6
    counter = headtally.load(verify=False)
    assert max(result.count for result in counter.count_many(views)) >= 2
