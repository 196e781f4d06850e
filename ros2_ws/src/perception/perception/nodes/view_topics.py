"""The live view's topics. Each is built only while it has a subscriber."""

IMAGE = "perception/view/image"
POINTS = "perception/view/points"
HEATMAP = "perception/view/heatmap"
PLAN_MARKERS = "perception/markers/plan"

# An underscore hides a topic from `ros2 topic list`.
PREVIEW = "perception/view/_preview"  # a policy server's chunk, while it is withheld from the arm
SCENE_STATE = "simulator/_scene_state"
