import unicodedata

import pytest

from lorapod.data.captions.metadata import read_rows
from lorapod.data.captions.text import decode_text

WESTERN = ["café", "a man\u2019s hat", "Größe über alles", "el niño en el río", "“hi” \u2014 ok…", "20°C", "Émile"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("text", ["", "a cat", "猫", "a 😀", "à la plage", "a +ADw- b", "<meta charset=latin1> é"])
def test_unicode_is_read_exactly_and_not_reported(text, encoding):
    assert decode_text(text.encode(encoding)) == (text, None)


def test_an_accent_at_the_end_of_a_large_table_is_read():
    text = "a.png,a cat\n" * 30_000 + "b.png,café"
    assert decode_text(text.encode()) == (text, None)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((text, "cp1252") for text in (*WESTERN, "a 24 m² room")),
        *((text, "mac_roman") for text in ("a man\u2019s hat", "Größe über alles", "el niño en el río", "à la plage")),
        ("1girl, 长发女孩, 微笑", "gbk"),
        ("żółta łódź na jeziorze", "cp1250"),
        ("ohwx, фотография кошки на диване", "cp1251"),
        ("ohwx, 公園で遊ぶ猫の写真", "cp932"),
        ("ohwx, 一只在公园里玩耍的猫", "gbk"),
        ("공원에서 노는 고양이 사진", "cp949"),
        ("一隻在公園裡玩耍的貓", "cp950"),
    ],
)
def test_a_legacy_encoding_is_recognised_and_reported(text, encoding):
    decoded, guessed = decode_text(text.encode(encoding))
    assert (decoded, guessed is not None) == (text, True)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((text, "mac_roman") for text in ("café", "“hi” \u2014 ok…", "Émile")),
        *((text, "cp1252") for text in ("à la plage", "black\u2013and\u2013white", "½ cup", "a red coat\u2014smiling")),
        ("yağmurlu bir k\u0131ş günü", "cp1254"),
    ],
)
def test_a_guess_that_is_wrong_is_still_reported(text, encoding):
    """chardet misreads these: they are too short to tell."""
    data = text.encode(encoding)
    decoded, guessed = decode_text(data)
    assert guessed is not None
    assert decoded == unicodedata.normalize("NFC", data.decode(guessed))


def test_what_is_not_text_is_refused():
    with pytest.raises(ValueError, match="not text"):
        decode_text(bytes(range(1, 200)))


def test_a_table_typed_by_hand():
    text = 'image, caption\na.png, a cat, asleep\nb.png, a 5" disk\n'
    assert list(read_rows("metadata.csv", text)) == [("a.png", "a cat, asleep"), ("b.png", 'a 5" disk')]


@pytest.mark.parametrize(
    ("name", "text", "says"),
    [
        ("metadata.csv", "a.png,a cat\n", "needs a header row"),
        ("metadata.csv", 'file,text\na.png,"a cat\nb.png,a dog\n', "quote that is never closed"),
        ("metadata.csv", "text,file\na cat, asleep,a.png\n", "too many cells in line 2"),
        ("metadata.jsonl", '{"file_name": "a", "text": "b"}\n{"file_name": \n', "fix line 2"),
        ("metadata.jsonl", '{"label": 1}', 'needs the keys "file_name" and "text"'),
        ("metadata.csv", "file,text\n,a cat\n,a dog\n", "has captions but no file names"),
        ("metadata.jsonl", "[" * 100_000, "fix line 1"),
    ],
    ids=range(7),
)
def test_a_table_that_cannot_be_read_says_where(name, text, says):
    with pytest.raises(ValueError, match=says):
        list(read_rows(name, text))
