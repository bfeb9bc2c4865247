"""The one dispatch from a name to a model. To add a model, write its class and add a row."""

from collections.abc import Mapping
from pathlib import Path

from egokit.benchmarks.suite import Suite
from egokit.datasets.manifests import open_data_root
from egokit.evaluation.captioners.base import CopyCaptioner
from egokit.evaluation.captioners.prompted import ServedCaptioner, VisionLanguageCaptioner
from egokit.evaluation.captioners.released import ReleasedCaptionerModel
from egokit.evaluation.captioners.trained import SavedCaptioner, StudyCaptioner
from egokit.evaluation.context import ModelSetup, StudyContext
from egokit.models.base import Model, ModelContext
from egokit.models.baselines.lda import Bayes, Lda
from egokit.models.baselines.linear import Chance, Nearest, Ridge
from egokit.models.custom import CustomModel
from egokit.models.egoinstructor.retriever_model import ReleasedRetriever
from egokit.models.pretrained.dual_encoder import DualEncoder, XClip
from egokit.models.pretrained.hub_encoder import HubEncoder
from egokit.models.pretrained.released_encoder import ReleasedEncoderModel
from egokit.models.pretrained.sentence import SentenceModel
from egokit.models.retriever.model import SavedRetriever
from egokit.retrieval.actions import Taxonomy
from egokit.training.retriever_model import StudyRetriever
from egokit.utils.errors import make_unknown_name_error

# The first class whose `matches_name` accepts a name takes it.
MODEL_CLASSES: list[type[Model]] = [
    # Baselines and retrievers.
    Chance,
    Ridge,
    Nearest,
    Lda,
    Bayes,
    StudyRetriever,
    # Captioners. `openai:NAME` must precede `module:Class`.
    StudyCaptioner,
    CopyCaptioner,
    ServedCaptioner,
    # Plug-ins.
    CustomModel,
    # Directories from `egokit train --out`.
    SavedRetriever,
    SavedCaptioner,
    # The authors' checkpoints.
    ReleasedEncoderModel,
    ReleasedCaptionerModel,
    ReleasedRetriever,
    # Hugging Face names and directories. The last class accepts any of them.
    SentenceModel,
    VisionLanguageCaptioner,
    XClip,
    DualEncoder,
    HubEncoder,
]


def find_model_class(name: object, context: ModelContext) -> type[Model]:
    if not isinstance(name, str | Path):
        return CustomModel
    for model_class in MODEL_CLASSES:
        if model_class.matches_name(str(name), context):
            return model_class
    valid_names = [alias for model_class in MODEL_CLASSES for alias in model_class.names]
    raise make_unknown_name_error("model", name, valid_names)


def create_model(name: object, settings: Mapping[str, object], context: ModelContext) -> Model:
    """Return the model for a name, path or object, with validated settings and nothing loaded."""
    name = str(name) if isinstance(name, Path) else name
    return find_model_class(name, context)(name, settings, context)  # type: ignore[arg-type]


def create_context(data: str | Path | None = None) -> StudyContext:
    """Return a context without a study, for commands that work on a user's own videos."""
    setup = ModelSetup()
    suite = Suite(setup, open_data_root(data), Path("videos").absolute(), Taxonomy().label)
    return StudyContext(setup, suite, create_model)
