"""Which classes a MONAI bundle gets."""

import inspect
import json
import subprocess
import sys
from pathlib import Path

import monai
import nibabel as nib
import numpy as np
import pytest
from monai.bundle import ComponentLocator, ConfigParser

import monai_inv as mi
from tests.batches import scan, write_scan

OURS = {
    name: value
    for name, value in vars(mi).items()
    if (inspect.isclass(value) or inspect.isfunction(value)) and value.__module__.startswith("monai_inv.")
}


@pytest.fixture
def switched():
    mi.use_in_bundles()
    yield
    mi.use_in_bundles(False)


def resolve(*targets):
    parser = ConfigParser([{"_target_": target, "_mode_": "callable"} for target in targets])
    return [parser.get_parsed_content(str(index)) for index in range(len(targets))]


def test_importing_the_package_changes_no_name():
    locator, unaware = ComponentLocator(), ComponentLocator(excludes="monai_inv")
    assert len(OURS) > 20
    for name in OURS:
        assert locator.get_component_module_name(name) == unaware.get_component_module_name(name)


@pytest.mark.filterwarnings("error:there are more than")
def test_short_names_stay_monais_and_full_names_are_ours():
    found = resolve("Spacingd", "DataLoader", "monai_inv.Invertd")
    assert found == [monai.transforms.Spacingd, monai.data.DataLoader, mi.Invertd]


@pytest.mark.filterwarnings("error:there are more than")
def test_use_in_bundles(switched):
    assert resolve(*OURS) == list(OURS.values())
    found = resolve("SpacingD", "UNet", "AsDiscreted", "monai.transforms.Spacingd")
    assert found == [mi.Spacingd, monai.networks.nets.UNet, monai.transforms.AsDiscreted, monai.transforms.Spacingd]
    mi.use_in_bundles(False)
    assert resolve("Spacingd") == [monai.transforms.Spacingd]


def inference_config(path, folder, invertd):
    preprocessing = [
        {"_target_": "LoadImaged", "keys": "image", "ensure_channel_first": True},
        {"_target_": "Orientationd", "keys": "image", "axcodes": "RAS"},
        {"_target_": "Spacingd", "keys": "image", "pixdim": [1.5, 1.5, 1.5]},
        {"_target_": "EnsureTyped", "keys": "image"},
    ]
    postprocessing = [
        {"_target_": invertd, "keys": "pred", "transform": "@pre", "orig_keys": "image", "nearest_interp": False},
        {"_target_": "SaveImaged", "keys": "pred", "output_dir": folder, "separate_folder": False, "resample": False},
    ]
    return {
        "pre": {"_target_": "Compose", "transforms": preprocessing},
        "post": {"_target_": "Compose", "transforms": postprocessing},
        "dataset": {"_target_": "Dataset", "data": [{"image": path}], "transform": "@pre"},
        "loader": {"_target_": "DataLoader", "dataset": "@dataset"},
        "evaluator": {
            "_target_": "SupervisedEvaluator",
            "device": "cpu",
            "val_data_loader": "@loader",
            "network": {"_target_": "torch.nn.Identity"},
            "postprocessing": "@post",
        },
        "used": "$[type(x).__module__.split('.')[0] for x in (@post.transforms[0], @pre.transforms[2], @loader)]",
        "run": ["$@evaluator.run()", "$print('packages:', *@used)"],
    }


@pytest.mark.parametrize(
    ("invertd", "additions", "packages"),
    [
        ("monai_inv.Invertd", {}, "monai_inv monai monai"),
        (
            "Invertd",
            {"imports": ["$import monai_inv"], "initialize": ["$monai_inv.use_in_bundles()"]},
            "monai_inv monai_inv monai_inv",
        ),
    ],
    ids=["only Invertd", "whole bundle"],
)
def test_a_bundle_runs_from_the_command_line(tmp_path, invertd, additions, packages):
    config = inference_config(write_scan(tmp_path / "ct.nii", scan()), str(tmp_path / "out"), invertd) | additions
    (tmp_path / "inference.json").write_text(json.dumps(config))
    command = [sys.executable, "-m", "monai.bundle", "run", "--config_file", str(tmp_path / "inference.json")]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    assert done.returncode == 0, done.stderr
    assert f"packages: {packages}\n" in done.stdout
    assert "more than 1 component" not in done.stderr
    (file,) = (tmp_path / "out").iterdir()
    saved, source = nib.load(file), nib.load(tmp_path / "ct.nii")
    np.testing.assert_allclose(saved.affine, source.affine, atol=1e-5)
    np.testing.assert_allclose(saved.get_fdata()[3:-3, 3:-3, 3:-3], source.get_fdata()[3:-3, 3:-3, 3:-3], atol=1e-4)
