"""Which classes count as similar."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from ssd_detector.errors import UserError
from ssd_detector.metrics.classes import loose_name, match_classes

_VOC_GROUPS = {
    "animals": "bird cat cow dog horse person sheep",
    "vehicles": "airplane bicycle boat bus car motorcycle train",
    "furniture": "chair couch diningtable",
    "": "bottle pottedplant tv",
}
_COCO_GROUPS = {
    "vehicle": "airplane bicycle boat bus car motorcycle train truck",
    "outdoor": "bench firehydrant parkingmeter stopsign trafficlight",
    "animal": "bear bird cat cow dog elephant giraffe horse sheep zebra",
    "accessory": "backpack handbag suitcase tie umbrella",
    "sports": "baseballbat baseballglove frisbee kite skateboard skis snowboard sportsball surfboard tennisracket",
    "kitchen": "bottle bowl cup fork knife spoon wineglass",
    "food": "apple banana broccoli cake carrot donut hotdog orange pizza sandwich",
    "furniture": "bed chair couch diningtable pottedplant toilet",
    "electronic": "cellphone keyboard laptop mouse remote tv",
    "appliance": "microwave oven refrigerator sink toaster",
    "indoor": "book clock hairdrier scissors teddybear toothbrush vase",
}

Groups = dict[str, list[str]]


def default_groups(class_names: Sequence[str], supercategories: Mapping[str, str] | None = None) -> Groups:
    """A COCO file's own supercategories; else VOC's groups if every class is VOC's; else COCO's, by name."""
    parents = [(supercategories or {}).get(name, "") for name in class_names]
    if len(set(parents)) < 2:  # one parent over everything, as exporters write it, says nothing
        voc, coco = (
            {n: g for g, names in table.items() for n in names.split()} for table in (_VOC_GROUPS, _COCO_GROUPS)
        )
        loose = list(map(loose_name, class_names))
        known = voc if voc.keys() >= set(loose) else coco
        parents = [known.get(name, "") for name in loose]
    groups: Groups = defaultdict(list)
    for name, parent in zip(class_names, parents, strict=True):
        groups[parent].append(name)
    return {parent: names for parent, names in groups.items() if parent and len(names) > 1}


def named_groups(class_names: Sequence[str], similar: Sequence[str | Sequence[str]]) -> Groups:
    """The user's groups, each a list of class names or a string of them between commas."""
    groups = {}
    for group in [similar] if isinstance(similar, str) else similar:
        typed = [name.strip() for name in (group.split(",") if isinstance(group, str) else group) if name.strip()]
        labels = match_classes(typed, class_names)[1:]
        if not labels.all():
            raise UserError(f"{typed[labels.argmin()]!r} is not one of the classes: {', '.join(class_names)}")
        if len(typed) < 2:
            raise UserError(f"a group of similar classes needs two or more, as in cat,dog; got {group!r}")
        names = [class_names[label - 1] for label in labels]
        groups[", ".join(names)] = names
    return groups
