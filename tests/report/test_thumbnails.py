import base64
from pathlib import Path

from PIL import Image

from lorapod.data.media import images
from lorapod.report.thumbnails import Thumbnail, render_all
from tests.support.media import PLACE, located_exif


def test_a_thumbnail_has_none_of_its_photos_metadata():
    Image.new("RGB", (64, 64)).save("a.jpg", exif=located_exif(), xmp=PLACE, comment=PLACE)
    thumbnail = Thumbnail(lambda: [images.read_image(Path("a.jpg"))], side=128)
    assert render_all([thumbnail], seconds=60) == 0
    assert PLACE not in base64.b64decode(thumbnail.uri.partition(",")[2])
