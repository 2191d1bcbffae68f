"""The labels of the `demo` graph: fictional plants and their attributes."""

# ruff: noqa: SIM905
ADJECTIVES = (
    "silver golden dwarf giant common lesser greater creeping weeping spotted "
    "striped woolly prickly sweet bitter wild royal pale dusky curly"
).split()
NOUNS = [
    stem + suffix
    for stem in "moon ember frost mist thorn dew star brook".split()
    for suffix in "fern bell wort reed moss".split()
]
TAILS_BY_RELATION = {
    "grows_in": "marsh meadow forest desert tundra dunes cliffs riverbank".split(),
    "native_to": (
        "Amber_Coast Cinder_Isles Glass_Valley Hollow_Hills Lantern_Bay Opal_Plateau Quiet_Fens Slate_Peaks"
    ).split(),
    "pollinated_by": "bees moths beetles bats hummingbirds butterflies hoverflies wind".split(),
    "flower_colour": "white yellow red pink purple blue orange green".split(),
    "flowers_in": "March April May June July August September October".split(),
    "prefers_soil": "clay sand loam chalk peat silt gravel ash".split(),
    "used_for": "tea dye rope perfume medicine paper oil thatch".split(),
    "eaten_by": "deer rabbits snails goats geese voles aphids tortoises".split(),
}
