"""Each real framework, on one rank and on two. The scenarios are in the modules beside this."""

import functools
import re

import pytest

from tests.integrations.launch import launched, program, scenarios
from tests.scripts import ROOT, run_script

MODULES = ["in_accelerate", "in_lightning", "in_timm", "in_trainer"]


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    chosen = [getattr(item, "callspec", None) for item in request.session.items]
    chosen = {tuple(map(each.params.get, ("framework", "scenario"))) for each in chosen if each}

    @functools.cache
    def of(module):
        names = [name for name in scenarios(module) if (module, name) in chosen]
        return launched(module, tmp_path_factory.mktemp(module), names)

    return of


@pytest.mark.timeout(900)  # A framework's first test waits for all of its scenarios.
@pytest.mark.parametrize(
    ("framework", "scenario"), [(each, name) for each in MODULES for name in scenarios(each)]
)
def test_scenario(outcomes, framework, scenario):
    if wrong := outcomes(framework)[scenario]:
        pytest.fail(f"{len(wrong)} wrong\n" + "\n".join(wrong[:6]), pytrace=False)


def test_every_program_of_the_guide_is_run_by_a_scenario():
    sources = "".join((ROOT / f"tests/integrations/{each}.py").read_text() for each in MODULES)
    run = {program(heading) for heading in re.findall(r'run_program\("(.*?)"\)', sources)}
    page = (ROOT / "docs/frameworks.md").read_text()
    assert run == set(re.findall(r"^```python\n(.*?)^```", page, re.S | re.M))


@pytest.mark.parametrize("name", ["accelerate", "transformers"])
def test_a_missing_framework_gives_the_install_command(tmp_path, name):
    source = f"""
        sys.modules["{name}"] = None
        try:
            import aloader.integrations.{name}
        except ModuleNotFoundError as error:
            print(error)
    """
    assert f"pip install {name}" in run_script(tmp_path, source)[0]
