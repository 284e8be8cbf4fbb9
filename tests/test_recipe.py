import pytest

from attrdet.cli.options import Options
from attrdet.errors import InputError
from attrdet.recipe import Recipe, load_recipe
from tests.helpers import ROOT


def test_the_paper_recipe():
    recipe = load_recipe("paper")
    training = recipe.training
    assert (training.architecture, training.ranks, training.batch_size) == ("resnet101", 4, 1024)
    assert len(recipe.attacks) * len(recipe.attributions) == 9
    assert recipe.selection.max_subject == 0.5
    assert Recipe().selection.max_subject == 1


@pytest.mark.parametrize("file", sorted(ROOT.glob("jobs/*.toml")), ids=lambda file: file.name)
def test_the_jobs_are_recipes(file):
    assert load_recipe(str(file)).attacks


def test_flags_beat_the_defaults_file_which_beats_the_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe = 'base = "paper"\nseed = 1\n[attack_settings.pgd-l2]\nsteps = 3'
    (tmp_path / "mine.toml").write_text(recipe)
    (tmp_path / "attrdet.toml").write_text(
        '\ufeffrecipe = "mine.toml"\nseed = 2\nmax-subject = 0.9'
    )
    recipe = Options.gather(seed=None, max_subject=1).new_recipe()
    assert (recipe.seed, recipe.selection.max_subject, recipe.selection.rgb_only) == (2, 1, True)
    assert (recipe.attack("pgd-l2").steps, recipe.attack("pgd-l2").eps) == ((3,), (1.0,))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"attacks": "pgd"}, "Unknown attack 'pgd'; use pgd-linf"),
        ({"attributions": ["lime"]}, "Unknown attribution"),
        ({"training": {"epoch": 3}}, "Unknown setting training.epoch"),
        ({"attack_settings": {"pgd-l2": {"eps": -1}}}, "eps"),
    ],
)
def test_mistakes(values, message):
    with pytest.raises(InputError, match=message):
        Recipe.parse(values)


def test_a_file_without_a_base_changes_only_what_it_names(tmp_path):
    (file := tmp_path / "short.toml").write_text("[training]\nepochs = 5")
    paper = load_recipe("paper")
    assert load_recipe(str(file), paper) == paper.changed({"training": {"epochs": 5}})
