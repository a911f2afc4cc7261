import re
import subprocess
import sys

import pytest
import torch
import train_and_generate
from corpus import read_text
from paths import ROOT

EXAMPLES = ROOT / "examples"
TEXT = "Caf\u00e9 \u201cprose\u201d,\n\nin two paragraphs.\n"


def run_demo(*arguments):
    command = [sys.executable, EXAMPLES / "train_and_generate.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("device", ["vulkan", "cpu", "cuda"][: 2 + torch.cuda.is_available()])
def test_demo_learns_generates_and_quantizes(device):
    result = run_demo("--steps", "40", "--length", "60", "--device", device)
    assert result.returncode == 0, result.stderr
    rows = re.findall(r"^ *\d+ +([\d.]+) +([\d.]+)$", result.stdout, re.MULTILINE)
    ours, torchs = ([float(loss) for loss in column] for column in zip(*rows, strict=True))
    assert ours == pytest.approx(torchs, abs=2e-5) and ours[-1] < ours[0] - 1
    assert float(re.search(r"within (\S+) of no cache", result.stdout)[1]) < 1e-4
    assert 0 < float(re.search(r"move them by ([\d.]+)%", result.stdout)[1]) < 2
    assert len(re.search(r"Int8Linear:\n\n(.*)\n\nCached", result.stdout, re.DOTALL)[1]) == 16 + 60
    assert 0 < float(re.search(r"relative error ([\d.]+)%", result.stdout)[1]) < 2


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_text_as_editors_save_it(tmp_path, encoding, newline):
    path = tmp_path / "text.txt"
    path.write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_text(path, None if "utf-8" in encoding else encoding) == TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"PK\3\4\0 zip" * 20, "not plain text"),
        (b"short", "has 5"),
        (TEXT.encode()[:8], r"at byte 6 \(0xe2\): unexpected end of data.*--encoding"),
        (TEXT.encode("cp1252"), r"at byte 3 \(0xe9\).*--encoding"),
        (TEXT.encode("utf-16"), r"at byte 0 \(0xff\).*--encoding"),
        ("plain".encode("utf-16-le"), "NUL characters.*--encoding"),
    ],
    ids=["zip", "short", "cut", "cp1252", "utf-16", "unmarked utf-16"],
)
def test_unusable_text_is_explained(tmp_path, capsys, content, message):
    (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(SystemExit, match="2"):
        train_and_generate.main(["--text", str(tmp_path / "text.txt")])
    assert re.search(message, capsys.readouterr().err)
