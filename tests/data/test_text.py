import pytest

from lorapod.core.encodings import decode_text
from lorapod.data.metadata import read_rows

WESTERN = [
    "café",
    "a man\u2019s hat",
    "à la plage",
    "Größe über alles",
    "el niño en el río",
    "“hi” \u2014 ok…",
    "20°C",
    "Émile",
]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((text, encoding) for text in WESTERN for encoding in ("cp1252", "mac_roman")),
        *(
            (text, "cp1252")
            for text in ("a red coat\u2014smiling", "black\u2013and\u2013white", "a 24 m² room", "½ cup")
        ),
        ("1girl, 长发女孩, 微笑", "gbk"),
        ("yağmurlu bir k\u0131ş günü", "cp1254"),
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
        ("metadata.jsonl", '{"file_name": "a", "text": "b"}\n{"file_name": \n', "mend line 2"),
        ("metadata.jsonl", '{"label": 1}', "needs a file_name and a text"),
        ("metadata.jsonl", "[" * 100_000, "mend line 1"),
    ],
    ids=range(6),
)
def test_a_table_that_cannot_be_read_says_where(name, text, says):
    with pytest.raises(ValueError, match=says):
        list(read_rows(name, text))
