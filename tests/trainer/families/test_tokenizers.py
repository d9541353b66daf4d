"""The token ids that the T5 encoders get, against those that sentencepiece gives."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import sentencepiece
import torch
from transformers import T5Tokenizer, UMT5EncoderModel

from lorapod.config.schema import ModelOptions
from lorapod.data.views import Prompt
from lorapod.models import MODELS
from lorapod_trainer.families.umt5 import Umt5Tokenizer
from lorapod_trainer.families.wan import Wan
from tests.support import OWN_ENVIRONMENT
from tests.support.tiny_flux import T5_SIZE

CAPTIONS = ["a photo of a red cat", "", "a 🦙 by the café, {ohwx}", "猫が寝ている", "𠮷 and ᚠ 100% <b>", "a cat " * 40]


@pytest.fixture
def umt5_folder(tmp_path):
    """A small vocabulary with UMT5's special ids and byte fallback, as `spiece.model` alone."""
    folder = tmp_path / "tokenizer"
    folder.mkdir()
    with (folder / "spiece.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["a photo of a red cat", "the cat sleeps by the door", "a red door and a dog"]),
            model_writer=file,
            vocab_size=300,
            hard_vocab_limit=False,
            byte_fallback=True,
            pad_id=0,
            eos_id=1,
            bos_id=2,
            unk_id=3,
        )
    (folder / "tokenizer_config.json").write_text(json.dumps({"extra_ids": 0}))
    return folder


def sentencepiece_ids(folder, length):
    processor = sentencepiece.SentencePieceProcessor(model_file=str(folder / "spiece.model"))
    return [[*processor.encode(caption)[: length - 1], processor.eos_id()] for caption in CAPTIONS]


@pytest.mark.parametrize(
    "files", [["spiece.model"], ["tokenizer.json"], ["spiece.model", "tokenizer.json"]], ids="+".join
)
def test_umt5_spells_unknown_characters_as_bytes_whichever_files_it_has(umt5_folder, files):
    expected = sentencepiece_ids(umt5_folder, 48)
    T5Tokenizer.from_pretrained(umt5_folder).save_pretrained(umt5_folder)
    for name in {"spiece.model", "tokenizer.json"} - set(files):
        (umt5_folder / name).unlink()

    ids, mask = Umt5Tokenizer(umt5_folder)(CAPTIONS, 48)

    assert ids.tolist() == [row + [0] * (48 - len(row)) for row in expected]
    assert mask.tolist() == [[1] * len(row) + [0] * (48 - len(row)) for row in expected]


def test_wan_encodes_the_tokens_of_sentencepiece(umt5_folder, tmp_path):
    encoder = UMT5EncoderModel(UMT5EncoderModel.config_class(vocab_size=300, **T5_SIZE)).eval()
    encoder.save_pretrained(tmp_path / "text_encoder")
    paths = {"tokenizer": umt5_folder, "text_encoder": tmp_path / "text_encoder"}
    family = Wan(MODELS["wan21_1b"], paths, ModelOptions(), torch.device("cpu"), torch.float32)

    encoded = family.load_text_encoder()([Prompt(caption) for caption in CAPTIONS])

    for tensors, ids in zip(encoded, sentencepiece_ids(umt5_folder, 512), strict=True):
        expected = encoder(torch.tensor([ids])).last_hidden_state[0]
        torch.testing.assert_close(tensors["sequence"], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.long
def test_t5_has_no_byte_fallback_so_flux_can_use_the_tokenizer_of_transformers(tmp_path):
    """FLUX's T5 has the vocabulary of every English T5."""
    code = "import huggingface_hub as hub; print(hub.hf_hub_download('google-t5/t5-small', 'spiece.model'))"
    downloaded = subprocess.check_output([sys.executable, "-c", code], env=OWN_ENVIRONMENT, text=True)
    (tmp_path / "spiece.model").symlink_to(Path(downloaded.splitlines()[-1]))

    tokens = T5Tokenizer.from_pretrained(tmp_path)(CAPTIONS, max_length=48, truncation=True)

    assert tokens.input_ids == sentencepiece_ids(tmp_path, 48)
