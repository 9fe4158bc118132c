import pytest

import tilewright as tw


def choices_of(plan):
    return plan.explain().split("Choices\n")[1].splitlines()[0]


def test_an_override_with_no_effect_is_explained_and_saved():
    plan = tw.plan("conv:n=1,c=32,h=20,w=20,k=32,r=5,s=5", machine="cpu", overrides={"winograd": True})
    for each in plan, tw.Plan.from_json(plan.to_json()):
        assert "winograd=false" in choices_of(each) and "dot" not in choices_of(each)
        assert "winograd=true: Winograd's method needs a 3×3 filter" in each.explain()
        assert '"winograd": true' in each.to_json()


def test_only_the_chosen_family_shows_its_choices():
    plan = tw.plan("512x512x512", machine="h100", overrides={"kernel": "portable", "pingpong": False})
    assert "permute" in choices_of(plan) and "pingpong" not in choices_of(plan) and "no effect" not in plan.explain()
    with pytest.raises(tw.PlanError, match="means nothing to the portable kernel"):
        tw.plan("512x512x512", machine="h100", overrides={"kernel": "portable", "pingpong": True})
