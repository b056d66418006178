"""GGUF files on a disk: their headers, damage, parts, names and identity."""

import hashlib
import random
import struct
import tracemalloc
from contextlib import suppress

import gguf
import numpy as np
import pytest
import torch

from tests.support.gguf import random_blocks
from towline.pipeline.checkpoint import gguf_names
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.checkpoint.fingerprint import fingerprint, identify
from towline.pipeline.checkpoint.gguf import read_header
from towline.pipeline.checkpoint.gguf_model import GgufModel
from towline.pipeline.errors import ModelError, UnsupportedError


def parse(data):
    return read_header(lambda wanted: bytes(data[wanted.start : wanted.end]), len(data))


def assert_has_tensors_of(checkpoint, tiny):
    found = {name: checkpoint.read_tensor(name) for name in checkpoint.tensor_files}
    expected = {name: torch.from_numpy(data) for name, (data, _) in tiny.tensors.items()}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_tensors_are_read_and_the_file_is_hashed_across_its_padding(tiny, tmp_path):
    path = tiny.write(tmp_path / "m.gguf", alignment=4096)
    checkpoint = Checkpoint(str(path))
    assert_has_tensors_of(checkpoint, tiny)
    assert checkpoint.weight_file("m.gguf").content == hashlib.sha256(path.read_bytes()).hexdigest()


def test_the_file_type_is_the_stated_one_or_else_the_commonest(tiny, tmp_path, tiny_model):
    assert Checkpoint(str(tiny.write(tmp_path / "m.gguf"))).file_type == "Q8_0"
    tiny.keys["general.file_type"] = int(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    assert Checkpoint(str(tiny.write(tmp_path / "m.gguf"))).file_type == "Q4_K_M"
    assert Checkpoint(str(tiny_model)).file_type is None


def test_the_identity_follows_the_content_and_not_the_name_or_the_neighbours(tiny, tmp_path):
    def identity(name):
        return identify(Checkpoint(str(tiny.write(tmp_path / name))))

    first = identity("a.gguf")
    (tmp_path / "config.json").write_text("not even JSON")
    assert fingerprint(identity("sha256-0123")) == fingerprint(first)
    tiny.keys["tokenizer.chat_template"] += " "
    changed = identity("b.gguf")
    assert changed.config == first.config and changed.tokenizer != first.tokenizer
    tiny.tensors["output_norm.weight"] = np.ones(64, np.float32), "F32"
    assert identity("c.gguf").weights != changed.weights


def test_a_file_that_changes_after_it_is_opened_is_refused(tiny, tmp_path):
    early, hashed = (Checkpoint(str(tiny.write(tmp_path / "m.gguf"))) for _ in range(2))
    identify(hashed)
    tiny.keys["llama.rope.freq_base"] = 5.0
    tiny.tensors["output_norm.weight"] = np.ones(64, np.float32), "F32"
    tiny.write(tmp_path / "m.gguf")
    with pytest.raises(ModelError, match="has changed since this worker started"):
        identify(early)
    with pytest.raises(ModelError, match="has changed since this worker started"):
        hashed.read_tensor("output_norm.weight")


def test_any_part_of_a_split_file_names_the_whole(tiny, tmp_path):
    first = tiny.write(tmp_path / "m.gguf", split_max_tensors=11, small_first_shard=True)
    assert first.name == "m-00001-of-00003.gguf"
    second, last = (tmp_path / f"m-0000{index}-of-00003.gguf" for index in (2, 3))
    assert_has_tensors_of(Checkpoint(str(first)), tiny)
    assert identify(Checkpoint(str(last))) == identify(Checkpoint(str(first)))
    last.write_bytes(second.read_bytes())
    with pytest.raises(ModelError, match=r"00003-of-00003\.gguf is part 2 of 3"):
        Checkpoint(str(first))
    last.unlink()
    with pytest.raises(ModelError, match=r"lacks its part m-00003-of-00003\.gguf\. Put all 3 parts"):
        Checkpoint(str(first))
    with pytest.raises(ModelError, match="is part 1 of 3"):
        Checkpoint(str(first.rename(tmp_path / "renamed.gguf")))


def test_a_folder_of_gguf_files_needs_a_tag(tiny, tmp_path):
    for name in ("m-Q8_0.gguf", "Q4_K_M/m-Q4_K_M.gguf", "mmproj-F16.gguf"):
        tiny.write(tmp_path / name)
    with pytest.raises(ModelError, match=r"only GGUF weights, so name one, as in .*:Q4_K_M\. It has: Q4_K_M, Q8_0\."):
        Checkpoint(str(tmp_path))
    assert Checkpoint(f"{tmp_path}:q4_k_m").files == ["Q4_K_M/m-Q4_K_M.gguf"]
    with pytest.raises(ModelError, match=r"no GGUF model for F16.*Q4_K_M, Q8_0"):
        Checkpoint(f"{tmp_path}:F16")
    tiny.write(tmp_path / "other-Q8_0.gguf")
    with pytest.raises(ModelError, match=r"several GGUF models for Q8_0.*m-Q8_0\.gguf, other-Q8_0\.gguf"):
        Checkpoint(f"{tmp_path}:Q8_0")
    with pytest.raises(ModelError, match=r"There is no file .*typo\.gguf"):
        Checkpoint(str(tmp_path / "typo.gguf"))
    with pytest.raises(ModelError, match=r"There is no file .*a:b/typo\.gguf"):
        Checkpoint(str(tmp_path / "a:b/typo.gguf"))
    with pytest.raises(ModelError, match="is a file, which has no revisions"):
        Checkpoint(str(tmp_path / "m-Q8_0.gguf"), "main")


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("F16", "m.f16.gguf"),
        ("bf16", "BF16/m-BF16-00001-of-00002.gguf"),
        ("Q4_K", None),
        ("Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("UD-Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("Q4_0", "m_q4_0.gguf"),
        ("BF16/m-BF16-00002-of-00002.gguf", "BF16/m-BF16-00001-of-00002.gguf"),
        ("Q8_0", None),
    ],
)
def test_a_tag_is_a_whole_word_of_a_models_first_file(tag, expected):
    files = ["BF16/m-BF16-00002-of-00002.gguf", "BF16/m-BF16-00001-of-00002.gguf", "a-mmproj-F16.gguf", "m.f16.gguf"]
    files += ["m-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf", "m_q4_0.gguf", "m-Q8_0.txt", "../m-Q8_0.gguf"]
    assert gguf_names.match_tag(files, tag) == ([expected] if expected else [])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "does not start like a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: b"tjgg" + data[4:], "the GGML format, which came before GGUF"),
        (lambda data: data[:4] + struct.pack("<I", 1) + data[8:], "GGUF version 1, and only 2 and 3 are read"),
        (lambda data: data[:3000], "cut short or damaged: its header runs past the file's 3,000 bytes"),
        (lambda data: data[:-100], r"cut short: it has [\d,]+ bytes where its header implies"),
        (lambda data: data[:8] + b"\xff" * 8 + data[16:], "its header claims 18,446,744,073,709,551,615 tensors"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(tiny, tmp_path, damage, message):
    path = tiny.write(tmp_path / "m.gguf")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ModelError, match=message):
        Checkpoint(str(path))


def test_version_2_is_read_and_a_big_endian_file_is_refused(tiny, tmp_path):
    data = tiny.write(tmp_path / "m.gguf").read_bytes()
    assert parse(data[:4] + struct.pack("<I", 2) + data[8:]) == parse(data)
    with pytest.raises(ModelError, match="it is big-endian"):
        Checkpoint(str(tiny.write(tmp_path / "m.gguf", endianess=gguf.GGUFEndian.BIG)))


def test_other_types_are_refused_by_name(tiny, tmp_path):
    for index, kind in enumerate(["IQ2_XXS", "TQ1_0"]):
        tiny.tensors[f"blk.{index}.ffn_up.weight"] = random_blocks(kind, (2, 256)), kind
    with pytest.raises(ModelError, match=r"stored as IQ2_XXS, TQ1_0, such as blk\.0\.ffn_up\.weight\. Choose a file"):
        Checkpoint(str(tiny.write(tmp_path / "m.gguf")))


@pytest.mark.parametrize(
    "value",
    [struct.pack("<IQ", 8, 1 << 36), struct.pack("<IIQ", 9, 8, 1 << 36), struct.pack("<IIQ", 9, 4, 1 << 30)],
    ids=["text", "list of texts", "list of numbers"],
)
def test_a_huge_length_in_a_huge_file_costs_one_small_read(value):
    start, sizes = b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k" + value, []

    def read(wanted):
        sizes.append(wanted.size)
        return start[wanted.start :].ljust(wanted.size, b"\0")

    with pytest.raises(ValueError, match="its header claims"):
        read_header(read, 1 << 40)
    assert sizes == [1 << 16]


def mutations(data, count):
    """Mostly of the fields outside the vocabulary, where each byte matters more."""
    generator, end = random.Random(0), min(each.byte_range.start for each in parse(data).tensors.values())
    spans = (0, data.index(b"tokenizer.ggml.tokens") + 50), (data.index(b"tokenizer.chat_template"), end), (0, end)
    extremes = [struct.pack("<Q", value) for value in (0, 1, 9, 1 << 20, 1 << 31, 1 << 40, 2**63, 2**64 - 1)]
    for _ in range(count):
        mutant = bytearray(data)
        for _ in range(generator.choice([1, 1, 1, 4])):
            at = generator.randrange(*generator.choice(spans))
            patch = generator.choice([generator.randbytes(1), generator.choice(extremes)[: generator.choice([4, 8])]])
            mutant[at : at + len(patch)] = patch
        yield mutant[: generator.randrange(end)] if generator.random() < 0.05 else mutant


def test_a_fuzzed_header_is_read_within_the_file_or_refused(tiny, tmp_path):
    data, num_read = tiny.write(tmp_path / "m.gguf").read_bytes(), 0
    for mutant in mutations(data, 1500):
        try:
            header = parse(mutant)
        except (ValueError, UnsupportedError) as error:
            assert str(error).startswith("it")
            continue
        assert all(0 < each.byte_range.start < each.byte_range.end <= len(mutant) for each in header.tensors.values())
        try:
            GgufModel("m", {"m": header})
            num_read += 1
        except ModelError:
            pass
    assert 50 < num_read < 750


def test_fuzzed_headers_take_little_memory(tiny, tmp_path):
    data = tiny.write(tmp_path / "m.gguf").read_bytes()
    tracemalloc.start()
    try:
        for mutant in mutations(data, 100):
            with suppress(ValueError, UnsupportedError):
                parse(mutant)
        assert tracemalloc.get_traced_memory()[1] < 8 * len(data)
    finally:
        tracemalloc.stop()
