"""A caption model's answers, as it continues "The subject can be seen" and "The scene shows". Few of them obey."""

import pytest

from lorapod.data.captions.caption_wording import Wording

SUBJECTS = {
    "sitting on a bench in a park.": "ohwx sitting on a bench in a park.",
    "riding horses at dawn.": "ohwx riding horses at dawn.",
    "in a kitchen. The subject is smiling.": "ohwx in a kitchen. ohwx is smiling.",
    "a dog sitting on a mossy log.": "ohwx sitting on a mossy log.",
    "a smiling young woman with long, curly red hair, wearing a coat.": "ohwx wearing a coat.",
    "a man in his thirties who is reading a book.": "ohwx reading a book.",
    "a white running shoe on a rock.": "ohwx on a rock.",
    "a gold earring on a table.": "ohwx on a table.",
    "a red cartoon character.": "ohwx",
    "as a red backpack. It is placed on a rock. It is sunny.": "ohwx placed on a rock. It is sunny.",
    "": "ohwx",
    "a blue-grey cat, lying on a white blanket, looking straight ahead with green eyes, and its tail is curled.": (
        "ohwx lying on a white blanket, looking straight ahead, and its tail is curled."
    ),
    "a girl wearing jeans. She is standing, and her hair is long and flowing. The light is soft.": (
        "ohwx wearing jeans. ohwx is standing. The light is soft."
    ),
    "a brown dog on a log. The dog has a broad chest. Its fur is soft. The dog is panting.": (
        "ohwx on a log. ohwx is panting."
    ),
    "a cat asleep on a sofa with its eyes closed.": "ohwx on a sofa with its eyes closed.",
}
STYLES = {
    "a dog on a log.": "ohwx, a dog on a log.",
    "a soft watercolor painting of a fox in a forest. The brushstrokes are loose.": "ohwx, a fox in a forest.",
    "a cartoon elephant and an anime-style girl.": "ohwx, an elephant and a girl.",
    "a harbour, drawn in a flat, retro style, with a muted palette.": "ohwx, a harbour.",
    "a man holding a painting of a ship.": "ohwx, a man holding a painting of a ship.",
}


@pytest.mark.parametrize("answer", SUBJECTS)
def test_the_trigger_word_takes_the_place_of_the_subject_and_its_looks(answer):
    assert Wording("subject", "ohwx").caption(answer) == SUBJECTS[answer]


@pytest.mark.parametrize("answer", STYLES)
def test_a_styles_caption_has_the_content_and_not_the_style(answer):
    assert Wording("style", "ohwx").caption(answer) == STYLES[answer]


def test_a_trigger_word_is_kept_as_it_is_typed():
    trigger = r"Dr. J\1 (hair)"
    assert Wording("subject", trigger).caption("a man on a hill. He waves.") == f"{trigger} on a hill. {trigger} waves."
    assert Wording("style").caption("a sketch of a hill.") == "a hill."


def test_a_caption_has_no_control_characters():
    assert Wording("plain").caption("A dog\x06 on grass.") == "A dog on grass."
