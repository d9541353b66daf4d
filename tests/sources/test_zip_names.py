"""The names in a zip that has no UTF-8 flag."""

import json
from pathlib import Path

import pytest

from tests.support.intake import inspect, unpacked, write_file, zipped
from tests.support.media import photo


@pytest.mark.parametrize(
    ("encoding", "stem"),
    [
        *(("gbk", stem) for stem in ("图片1", "猫", "一")),
        *(("big5", stem) for stem in ("照片1", "測試", "功")),
        *(("cp932", stem) for stem in ("猫", "表", "ｶﾀｶﾅ")),
        ("cp949", "소녀"),
        ("cp866", "я"),
        ("cp437", "año"),
        ("utf-8", "è"),
    ],
)
@pytest.mark.parametrize("table", ["metadata.csv", "metadata.jsonl"])
def test_a_table_of_captions_decides_the_encoding(encoding, stem, table):
    text = f"file_name,text\n{stem}.png,a cat\n"
    if table.endswith("jsonl"):
        text = json.dumps({"file_name": f"{stem}.png", "text": "a cat"})
    files = {f"{stem}.png": photo(Path("a.png")).read_bytes(), table: text.encode()}
    (item,) = inspect(dataset_path=unpacked(write_file(zipped(files, encoding))))["dataset"]["items"]
    assert (item["file"], item["caption"]) == (f"{stem}.png", "a cat")


@pytest.mark.parametrize(
    ("encoding", "stem"),
    [
        ("gbk", "图片1"),
        ("big5", "照片1"),
        ("cp932", "写真"),
        ("cp949", "사진"),
        ("cp866", "фото"),
        ("cp437", "Müller"),
        *(("utf-8", stem) for stem in ("图片", "сім\u02bcя", "șțară", "λίμνη", "қазақ")),
    ],
)
def test_everyday_names_need_no_table(encoding, stem):
    folder = unpacked(write_file(zipped({f"{stem}.png": b""}, encoding)))
    assert [path.stem for path in Path(folder).iterdir()] == [stem]
