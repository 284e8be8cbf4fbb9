import json
from dataclasses import replace

import huggingface_hub
import pytest
import timm
import torch

from attrdet.errors import InputError
from attrdet.victim.classes import map_labels
from attrdet.victim.loading import load_classifier, prepare


def test_normalisation_lives_inside_the_model(resnet):
    bare = timm.create_model("resnet18.tv_in1k", pretrained=True).eval()
    mean, std = (torch.tensor(bare.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    images = resnet.probe()
    torch.testing.assert_close(resnet.reference(images), bare((images - mean) / std))


def test_a_local_model_folder(tmp_path):
    model = timm.create_model("resnet10t", num_classes=3)
    names = {"label_names": ["ant", "bee", "cat"]}
    timm.models._hub.save_for_hf(model, tmp_path, model_config=names, safe_serialization=True)
    _, traits = load_classifier(str(tmp_path))
    assert traits.digest == prepare(model)[1].digest
    assert map_labels(traits, ["Cat", "0"], False) == {"Cat": 2, "0": 0}


def test_no_pickle_is_loaded_whatever_the_config_says(tmp_path, monkeypatch):
    model = timm.create_model("test_resnet", num_classes=3)
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization="both")
    config = json.loads((tmp_path / "config.json").read_text())
    config["pretrained_cfg"] |= {"hf_hub_filename": "pytorch_model.bin", "custom_load": "hf"}
    (tmp_path / "config.json").write_text(json.dumps(config))

    def download(repo_id, filename, **options):
        if not (tmp_path / filename).exists():
            raise huggingface_hub.errors.EntryNotFoundError(filename)
        return str(tmp_path / filename)

    for module in (huggingface_hub, timm.models._hub):
        monkeypatch.setattr(module, "hf_hub_download", download)
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("A pickle was loaded."))
    for name in ("hf-hub:some/one", str(tmp_path)):
        assert load_classifier(name)[1].digest == prepare(model)[1].digest
    (tmp_path / "model.safetensors").unlink()
    for name in ("hf-hub:some/one", str(tmp_path), "resnet18.tv_in1k"):
        with pytest.raises(InputError, match="safetensors"):
            load_classifier(name)


def test_v2_weights_are_used_at_224():
    assert prepare(timm.create_model("resnet50.tv2_in1k"))[1].size == 224


@pytest.mark.parametrize("name", ["resnet5O", "no_such_module:f", "os:getcwd", "resnet18.no_tag"])
def test_a_wrong_name_is_an_input_error(name):
    with pytest.raises(InputError, match=name):
        load_classifier(name)


def test_indices_wordnet_ids_and_names(resnet):
    labels = {"n01440764": 0, "n03888257": 701, "7.0": 7, "Great_white_shark": 2, "tabby cat": 281}
    labels |= {"2.81e+02": 281, "\uff17": 7, "tench,\xa0Tinca\xa0tinca": 0}
    assert map_labels(resnet.traits, list(labels), False) == labels


@pytest.mark.parametrize(
    ("label", "message"),
    [("1001", "no index"), ("1000", "count from 1"), ("crane", "any class of")],
)
def test_an_unclear_label_is_refused(resnet, label, message):
    with pytest.raises(InputError, match=message):
        map_labels(resnet.traits, ["3", label], False)


def test_folders(resnet, tiny):
    assert map_labels(resnet.traits, ["holiday", "2023"], True) == {}
    two_classes = replace(tiny.traits, num_classes=2)
    assert map_labels(two_classes, ["dog", "cat"], True) == {"cat": 0, "dog": 1}
    with pytest.raises(InputError, match="holiday"):
        map_labels(resnet.traits, ["holiday", "n01440764"], True)
