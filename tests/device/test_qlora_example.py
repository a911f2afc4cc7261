import json
import re

import pytest

pytest.importorskip("trl", reason="scripts/test-transformers installs it")
import qlora

PAIRS = [("Où ça?", "Là,\u2028bas."), ("007", "1e3")]
LINES = [json.dumps({"prompt": p, "completion": c}, ensure_ascii=False) for p, c in PAIRS]


@pytest.mark.timeout(1200)
def test_a_pretrained_model_learns_its_name_in_4_bits_and_keeps_it(tmp_path, capsys):
    qlora.main(["--output", str(tmp_path), "--steps", "6", "--tokens", "12"])
    printed = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"'loss': '?([\d.e-]+)", printed)]
    assert len(losses) == 6 and losses[-1] < losses[0] / 10
    assert printed.endswith(f"> {qlora.QUESTIONS[0]}\n{qlora.ANSWER}\n")
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("\n".join(LINES), None),
        ("\ufeff" + "\r\n\r\n".join(LINES) + "\r\n", None),
        ("\r".join(LINES), "utf-16"),
    ],
)
def test_data_is_read_however_it_was_saved(tmp_path, text, encoding):
    (path := tmp_path / "data.jsonl").write_bytes(text.encode(encoding or "utf-8"))
    expected = [
        {"prompt": qlora.turn("user", prompt), "completion": qlora.turn("assistant", completion)}
        for prompt, completion in PAIRS
    ]
    assert qlora.read_examples(path, encoding) == expected


SYSTEM, USER = qlora.turn("system", "Be brief."), qlora.turn("user", "When?")
REPLY = qlora.turn("assistant", "2020-01-01")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": USER + REPLY}, None),
        ({"prompt": USER, "completion": REPLY}, None),
        ({"text": "2020-01-01"}, None),
        ({"system": "Be brief.", "messages": USER + REPLY}, {"messages": SYSTEM + USER + REPLY}),
        (
            {"system": "Be brief.", "prompt": "When?", "completion": "2020-01-01"},
            {"prompt": SYSTEM + USER, "completion": REPLY},
        ),
        ({"conversations": [{"from": "user", "value": "When?"}]}, {"messages": USER}),
    ],
)
def test_trls_formats_are_read_whole(tmp_path, row, expected):
    (path := tmp_path / "data.jsonl").write_text(json.dumps(row))
    assert qlora.read_examples(path, None) == [expected or row]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"", [], "holds no examples"),
        (b"\n{", [], "line 2 of data.jsonl is not JSON"),
        (b'{"prompt": "a", "completion": 1}', [], 'needs a "prompt" and a "completion"'),
        (
            b'{"text": "a"}\n{"prompt": "a", "completion": "b"}',
            [],
            "line 2 of data.jsonl has another",
        ),
        (LINES[0].encode("utf-16"), [], "--encoding"),
        (b"", ["--data", "missing.jsonl"], "missing.jsonl"),
        (b"", ["--output", "."], "would be overwritten"),
        (b"", ["--steps", "0"], "1 or more"),
    ],
)
def test_mistakes_are_explained_first(tmp_path, monkeypatch, capsys, content, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data.jsonl").write_bytes(content)
    with pytest.raises(SystemExit, match="2"):
        qlora.main(["--data", "data.jsonl", *options])
    assert message in capsys.readouterr().err
