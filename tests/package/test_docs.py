"""The manual against the code.

A `python` block that opens with `name(...) ->` lists signatures, which are compared with the real
ones. Every other one is an example. A page's examples run in order, and share their variables.
"""

import contextlib
import functools
import inspect
import operator
import re
from pathlib import Path

import pytest
import tokenizers
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from hf_models import VOCABULARY, tiny_model
from paths import ROOT
from placement import call_in_new_process
from torch.testing import assert_close

import gpuops
import gpuops.hf

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = ROOT / "docs/reference.md"
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
SIGNATURE = re.compile(r"^([\w.]+)\(((?:[^()]|\([^()]*\))*)\) ->", re.MULTILINE)
# Every torch module has these, and no user calls them.
MODULE_HOOKS = {"extra_repr", "register_parameter", "reset_parameters"}


def blocks(page, language="python"):
    return [code for fenced, code in FENCE.findall(page.read_text()) if fenced == language]


def examples(page):
    return [code for code in blocks(page) if not SIGNATURE.match(code)]


def listings(page):
    return [code for code in blocks(page) if SIGNATURE.match(code)]


def for_pages(having):
    return pytest.mark.parametrize("page", list(filter(having, PAGES)), ids=lambda page: page.name)


def first_column(page):
    """The code spans in the first column of the page's tables."""
    cells = re.findall(r"^\| (`[^|]*`) \|", page.read_text(), re.MULTILINE)
    return [span for cell in cells for span in re.findall(r"`([^`]+)`", cell)]


@functools.cache
def source_text():
    """The product's source, with string literals that span lines joined."""
    files = [*ROOT.glob("python/**/*.py"), *ROOT.glob("csrc/**/*.cpp"), *ROOT.glob("csrc/**/*.h")]
    return re.sub(r'"\s*\n\s*f?"', "", "\n".join(file.read_text() for file in files))


def use_small_downloads(monkeypatch, folder):
    """Random models stand in for the hub's. Folders that an example saved load as usual."""
    load = gpuops.hf.load

    def model(name, **options):
        if Path(name).is_dir():
            return load(name, **options)
        tiny_model().save_pretrained("download")
        return load("download", **options)

    def tokenizer(name):
        words = tokenizers.models.WordLevel({str(i): i for i in range(VOCABULARY)}, unk_token="3")
        backend = tokenizers.Tokenizer(words)
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)

    monkeypatch.chdir(folder)
    monkeypatch.setattr(gpuops.hf, "load", model)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", tokenizer)


@contextlib.contextmanager
def process_group_if_needed(page):
    distributed = any("torch.distributed" in code for code in examples(page))
    if distributed:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    if distributed:
        dist.destroy_process_group()


def run_examples(path, folder):
    page, names, before = Path(path), {}, gpuops.stats()["dispatches"]
    with pytest.MonkeyPatch.context() as monkeypatch, process_group_if_needed(page):
        use_small_downloads(monkeypatch, folder)
        for number, code in enumerate(examples(page), 1):
            exec(compile(code, f"{page.name}, example {number}", "exec"), names)
    assert gpuops.stats()["dispatches"] > before


@for_pages(examples)
def test_examples_run(page, tmp_path):
    if re.search(r"gpuops\.device|use_vulkan|hf\.load", "".join(examples(page))):
        call_in_new_process(run_examples, str(page), str(tmp_path), GPUOPS_FALLBACK="error")
    else:
        run_examples(page, tmp_path)


def test_the_example_of_the_three_ops_stands_alone_and_is_right():
    names = {}
    exec(examples(ROOT / "README.md")[1], names)
    head, hidden, labels = (names[name] for name in ("head", "hidden", "labels"))
    loss = F.cross_entropy(head(hidden).flatten(0, 1), labels.flatten())
    assert_close(head.weight.grad, torch.autograd.grad(loss, head.weight)[0], rtol=1e-5, atol=1e-6)
    q = names["q"].transpose(1, 2)
    attended = F.scaled_dot_product_attention(q, q, q, is_causal=True).transpose(1, 2)
    assert_close(names["attended"], attended, rtol=1e-4, atol=1e-5)
    expected = head(attended.flatten(2))
    assert (names["logits"] - expected).norm() < 0.02 * expected.norm()


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [each.replace(annotation=each.empty) for each in found if each.name != "self"]


def assert_real_signature(name, written):
    """`...` stands for the keywords of `fused_cross_entropy` that all three losses have."""
    keywords = [p for p in parameters(gpuops.fused_cross_entropy) if p.kind == p.KEYWORD_ONLY]
    shared = [p for p in keywords if p.name != "class_dim"]
    written = written.replace("...", ", ".join(map(str, shared)))
    documented = eval(f"(lambda {written}: None)", {"torch": torch})
    real = operator.attrgetter(name.removeprefix("gpuops."))(gpuops)
    assert parameters(documented) == parameters(real), name


@for_pages(listings)
def test_listed_signatures_are_real(page):
    for code in listings(page):
        found = SIGNATURE.findall(code)
        assert len(found) == len(re.findall(r"^\S", code, re.MULTILINE)), f"no `->` in:\n{code}"
        for name, written in found:
            assert_real_signature(name, written)


def public_names():
    """Each public name, and whether its parameters must be listed."""
    for prefix, module in [("", gpuops), ("nn.", gpuops.nn), ("hf.", gpuops.hf)]:
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.ismodule(value):
                continue
            if value is not gpuops.Profile:  # only profile() makes one
                yield prefix + name, True
            if not inspect.isclass(value) or issubclass(value, tuple):
                continue
            for member in vars(value).keys() - MODULE_HOOKS:
                if not member.startswith("_"):
                    yield f"{prefix}{name}.{member}", callable(getattr(value, member))


def test_the_reference_has_every_name_and_parameter():
    entries = {span.partition("(")[0]: span for span in first_column(REFERENCE)}
    public = dict(public_names())
    assert public.keys() <= entries.keys(), public.keys() - entries.keys()
    for name, span in entries.items():
        if "(" in span or public.get(name):
            assert span.endswith(")"), f"{name} has no signature"
            assert_real_signature(name, span.partition("(")[2][:-1])


def test_the_reference_has_every_environment_variable():
    read = set(re.findall(r'"(GPUOPS_[A-Z_]+|LOCAL_RANK|XDG_CACHE_HOME)"', source_text()))
    listed = {span for span in first_column(REFERENCE) if span.isupper()}
    assert listed == read | {"PYTORCH_CUDA_ALLOC_CONF"}


def test_the_reference_has_every_schema():
    schemas = [str(schema) for schema in torch._C._jit_get_all_schemas()]
    public = [s.removeprefix("gpuops::") for s in schemas if re.match("gpuops::[^_]", s)]
    (listing,) = blocks(REFERENCE, "text")
    assert sorted(re.sub(r"\n +", " ", listing).splitlines()) == sorted(public)


def test_troubleshooting_quotes_real_messages():
    quoted = first_column(ROOT / "docs/troubleshooting.md")
    assert quoted
    assert [message for message in quoted if message not in source_text()] == []


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    targets = re.findall(r"\]\(([^)]+)\)", re.sub(r"`[^`]*`", "", prose(page)))
    return [target for target in targets if "://" not in target]


@for_pages(links)
def test_links_resolve(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in links(page) if not resolves(link)] == []


def test_the_readme_lists_every_page():
    assert {page.relative_to(ROOT).as_posix() for page in PAGES[1:]} <= set(links(PAGES[0]))
