"""Makes runs to compare without training them."""

import shutil


def copy_run(run, path, seed=1, **changes):
    """Copies a run of seed 1, and edits its recipe as if it had been trained with other settings.

    Each of the `changes` is a key's last part, with a pair of its old and its new value.
    """
    shutil.copytree(run, path)
    recipe_path = path / "recipe.yaml"
    recipe = recipe_path.read_text().replace("\nseed: 1\n", f"\nseed: {seed}\n")
    for key, (old_value, new_value) in changes.items():
        assert f" {key}: {old_value}\n" in recipe
        recipe = recipe.replace(f" {key}: {old_value}\n", f" {key}: {new_value}\n")
    recipe_path.write_text(recipe)
    return path
