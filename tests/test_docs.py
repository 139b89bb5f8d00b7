"""The manual against the code."""

import re

from support import ROOT, SENTENCE, TINY

import sflm_jax
from sflm_jax import parsing, runs

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_every_setting_is_documented():
    text = "".join((ROOT / "docs" / name).read_text() for name in ("configuration.md", "data.md"))
    keys = parsing.flatten(sflm_jax.default_config().to_dict())
    assert [key for key in keys if f"`{key.removeprefix('data.')}`" not in text] == []


def test_every_flag_in_the_manual_is_a_setting():
    used = {key for page in PAGES for key in re.findall(r"--config\.([a-z_.]+)=", page.read_text())}
    known = parsing.flatten(sflm_jax.default_config().to_dict()).keys()
    assert len(used) > 5 and used <= known


def test_every_link_between_pages_leads_somewhere():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\(([\w/.-]+\.md)#?([\w-]*)\)", page.read_text()):
            headings = re.findall(r"^#+ (.+)", (page.parent / name).read_text(), re.MULTILINE)
            assert anchor in {
                "",
                *(h.lower().replace(" ", "-").replace("'", "") for h in headings),
            }, (page, anchor)


def test_the_python_example_runs(tmp_path, monkeypatch, capsys):
    def tiny_train(config, workdir, overrides):
        return runs.train(config, workdir, overrides | TINY)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sflm_jax, "train", tiny_train, raising=False)
    (tmp_path / "corpus.txt").write_text(SENTENCE * 40)
    page = (ROOT / "docs" / "python-api.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    assert re.search(r"\(2, 16\)\nThe.* end", capsys.readouterr().out, re.DOTALL)
