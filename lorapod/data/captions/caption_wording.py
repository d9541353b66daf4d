"""What a caption model is asked, and the rules that turn its answer into a training caption.

A LoRA ties to its trigger word whatever the captions leave unsaid. So a subject's caption omits what the subject is and
how it looks, and a style's omits the style. The model never sees the trigger word, and may not follow its instruction.
"""

import re
from dataclasses import dataclass
from typing import Literal

Kind = Literal["subject", "style", "plain"]

# For each kind: the instruction, and the words with which the model's answer is made to start.
_PROMPTS: dict[Kind, tuple[str, str]] = {
    "subject": (
        "Write one or two plain sentences about the main subject of this picture: its pose or action, any clothes "
        'that it wears, the place, the background and the light. Call it "the subject". Do not say what it is, and '
        "do not describe its face, hair, body, colour or material. Do not name anyone, and do not guess.",
        "The subject can be seen",
    ),
    "style": (
        "Write one or two plain sentences about what this picture shows: the people, animals and things, what they "
        "do and where they are. Describe them as if they were real. Do not mention the medium, the style, the "
        "technique or the colour palette. Do not name anyone, and do not guess.",
        "The scene shows",
    ),
    "plain": (
        "Describe this picture in one or two plain sentences: the subject, what it is doing, the setting, the "
        "lighting and the style. Start with the subject. Do not name anyone, and do not guess.",
        "",
    ),
}
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f]")  # A file with one would be refused as not text.
_PLACE = (
    "on|in|at|atop|against|near|next|beside|behind|inside|under|among|amid|between|by|before|over|above|through|"
    "across|along|outside|outdoors|indoors|from"
)
# Where the words that name the subject end, and those about the moment begin. "A smiling woman" has not got there.
_MOMENT = re.compile(
    rf"\b(?<!-)(?:(?:{_PLACE})(?![\w-])(?! (?:his|her|their) \w*(?:ties|0s)\b)"
    r"|wearing|holding|carrying|playing|eating|drinking|facing|dressed|seated|perched|placed|positioned|posed|parked"
    r"|displayed|shown|seen|surrounded|nestled|curled|sits|stands|lies|rests"
    r"|(?<!\ba )(?<!\ban )(?!(?:\w*thing|(?:ear|st|sp)?ring|building|painting|drawing|[kw]ing|duckling|featuring)\b)"
    rf"\w+ing(?=$|,| (?:{_PLACE}|an?|the|its|his|her|their|and|with|to|towards?|into|up|down|out|off|\w+ly)\b))",
    re.IGNORECASE,
)
_FEATURE = r"(?:hair|fur|skin|complexion|beard|mo?ustache|freckles|eyes|ears|nose|whiskers|markings|feathers|build)"
_PASSING = r"(?:closed|open|shut|wet|tied|blowing)"  # a state of the eyes or the hair, which a prompt may ask for
_WITH_FEATURE = re.compile(
    rf",? (?:with|and) (?:(?!(?:{_PLACE}|{_PASSING}|and an?|with)\b)[\w-]+,? ){{1,5}}"
    rf"{_FEATURE}(?=$|,| (?:and|{_PLACE})\b)",
    re.IGNORECASE,
)
_ABOUT_LOOKS = re.compile(rf"\b{_FEATURE}\b|\byears old\b|\bmade of\b", re.IGNORECASE)
_IS_PASSING = re.compile(rf"\b{_PASSING}\b", re.IGNORECASE)
_MEDIUM = (
    r"(?:painting|drawing|illustration|sketch|render(?:ing)?|artwork|art|cartoon|photo(?:graph)?|image|picture|print"
    r"|depiction|watercolou?r)"
)
_MEDIUM_OF = re.compile(
    rf"^(?:(?!(?:{_PLACE}|with|holding)\b)[\w-]+,? ){{0,6}}{_MEDIUM} (?:of|depicting|showing|featuring|shows|depicts) ",
    re.IGNORECASE,
)
_STYLE_WORD = re.compile(
    r"\b(?:(an?) )?(?:(?:[\w]+-style|cartoon(?:ish|-like)?|anime|manga|animated|styli[sz]ed|illustrated|hand-drawn"
    r"|watercolou?r|pixel[ -]art|pixelated|minimalist(?:ic)?|impressionist(?:ic)?|monochrom(?:e|atic)|3D|low-poly),? )+"
    r"(?=(\w))",
    re.IGNORECASE,
)
_IN_A_STYLE = re.compile(
    r",? (?:(?:drawn|painted|rendered|depicted|done) )?in (?:an?|the) (?:[\w-]+,? ){0,4}style\b[^,]*", re.IGNORECASE
)
_ABOUT_STYLE = re.compile(
    r"\b(?:style|brush ?(?:strokes?|work)|palette|line ?(?:art|work)|outlines|shading|aesthetic|artwork|illustration"
    r"|rendered|watercolou?rs?|the (?:painting|drawing|artist))\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Wording:
    """The way in which one dataset's captions are written."""

    kind: Kind
    trigger: str = ""

    @property
    def instruction(self) -> str:
        return _PROMPTS[self.kind][0]

    @property
    def opening(self) -> str:
        """The first words of the answer. The model only continues them, so the subject's place is known."""
        return _PROMPTS[self.kind][1]

    def caption(self, answer: str) -> str:
        """Turn the words that the model has put after the opening into the caption."""
        text = " ".join(_CONTROL_CHARACTER.sub(" ", answer).split()).lstrip(":, ")
        if self.kind == "plain":
            return text
        sentences = [sentence.rstrip(".!") for sentence in re.split(r"(?<=[.!]) ", text)]
        if self.kind == "subject":
            sentences = _about_subject(sentences, self.trigger)
        else:
            sentences = _about_content(sentences)
            sentences[0] = ", ".join(filter(None, (self.trigger, sentences[0])))
        caption = ". ".join(filter(None, sentences))
        return caption if caption == self.trigger else f"{caption}."


def _about_subject(sentences: list[str], trigger: str) -> list[str]:
    """Put the trigger word in the place of the words that name the subject, and leave out its lasting looks."""
    first, *others = sentences
    moment = _MOMENT.search(first)
    is_named = not re.match(r"(?!\w*thing)\w+(?:ing|ly)\b", first)  # else the model has obeyed: "riding horses"
    start = (moment.start() if moment else len(first)) if is_named else 0
    naming = re.split(r" (?:with|that|who|which|featuring)\b", first[:start])[0]
    nouns = ["subject", *re.findall(r"\w+", naming)[-1:]]
    names = re.compile(rf"\b[Tt]he (?:{'|'.join(map(re.escape, nouns))})\b|^(?:He|She)\b")

    def with_trigger(text: str) -> str:
        return names.sub(lambda _: trigger, _without_looks(text))

    is_description = re.compile(rf"(?:{names.pattern}|It) (?:has|is an?|features|appears to be an?)\b").match
    kept = [with_trigger(sentence) for sentence in others if not is_description(sentence)]
    if not moment and is_named and kept:  # "ohwx. It is on a rock" becomes "ohwx on a rock"
        repeated = re.match(rf"(?:It|{re.escape(trigger)}) is (?=(.+))", kept[0])
        if repeated and _MOMENT.match(repeated[1]):
            return [f"{trigger} {repeated[1]}", *kept[1:]]
    return [f"{trigger} {with_trigger(first[start:])}".strip(), *kept]


def _without_looks(sentence: str) -> str:
    text = _WITH_FEATURE.sub("", sentence)
    clauses = text.split(", ")
    for index, clause in enumerate(clauses):
        if _ABOUT_LOOKS.search(clause) and not _IS_PASSING.search(clause):
            return ", ".join(clauses[:index])  # what follows may be the rest of that clause
    return text


def _about_content(sentences: list[str]) -> list[str]:
    """Leave out the medium and the style."""

    def article_for_next_word(match: re.Match[str]) -> str:
        if not match[1]:
            return ""
        return f"{match[1][0]}n " if match[2].lower() in "aeiou" else f"{match[1][0]} "

    first, *others = (_IN_A_STYLE.sub("", sentence) for sentence in sentences)
    content, *clauses = _MEDIUM_OF.sub("", first).split(", ")
    first = ", ".join([content, *(clause for clause in clauses if not _ABOUT_STYLE.search(clause))])
    kept = [first, *(sentence for sentence in others if not _ABOUT_STYLE.search(sentence))]
    return [_STYLE_WORD.sub(article_for_next_word, sentence) for sentence in kept]
