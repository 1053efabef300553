"""The operators of `ai.onnx.ml`, with their learned numbers as inputs.

ONNX keeps those numbers in attributes. The client turns them into weights (`onnx/classical/` there), so that they stay
with the caller, and a retrained model is the same graph. It also turns each text into a number.
"""

from kernelgen.graph.operators.call import OPERATORS
from kernelgen.graph.operators.declaring import ANY_NUMBER, Schema
from kernelgen.graph.operators.ml import features, margins, trees

DOMAIN = "ai.onnx.ml"
IN_A_CONFIG = " in a graph config, where its learned numbers are inputs; load the model from its ONNX file"

_TRANSFORM = "post_transform:string?"
_FOREST = "X:12 table:1 features:1 divisor:1 base:1 leaves:1?"
_OF_FOREST = f"{_TRANSFORM} takes_largest?"
_SVM = "X:12 coefficients:2 rho:1 vectors:2? gamma_and_coef0:1?"
_OF_SVM = "kernel_type:string? degree:float?"

SCHEMAS = {
    "ArrayFeatureExtractor": Schema(features.extract, "X Y"),
    "Binarizer": Schema(features.binarize, "X threshold:1"),
    "CategoryMapper": Schema(features.encode_labels, "X keys:1 values:1"),
    "FeatureVectorizer": Schema(features.join, f"X {ANY_NUMBER}", "inputdimensions:ints"),
    "Imputer": Schema(features.impute, "X imputed:1 replaced:1"),
    "LabelEncoder": Schema(features.encode_labels, "X keys:1 values:1"),
    "Normalizer": Schema(features.normalize, "X", "norm:string?"),
    "OneHotEncoder": Schema(features.one_hot, "X categories:1", "zeros?"),
    "Scaler": Schema(features.scale, "X offset:1 scale:1"),
    "ZipMap": Schema(features.zip_map, "X:12", "keys"),
    "LinearClassifier": Schema(margins.classify_linear, "X:12 coefficients:2 intercepts:1 labels:1", _TRANSFORM),
    "LinearRegressor": Schema(margins.regress_linear, "X:12 coefficients:2 intercepts:1", _TRANSFORM),
    "SVMClassifier": Schema(
        margins.classify_svm, f"{_SVM} labels:1 ballots:2? prob_a:1? prob_b:1?", f"{_TRANSFORM} {_OF_SVM}"
    ),
    "SVMRegressor": Schema(margins.regress_svm, _SVM, f"{_OF_SVM} one_class?"),
    "TreeEnsemble": Schema(trees.regress, _FOREST, _OF_FOREST),
    "TreeEnsembleClassifier": Schema(trees.classify, f"{_FOREST} labels:1 boundary:1?", f"{_OF_FOREST} deciding?"),
    "TreeEnsembleRegressor": Schema(trees.regress, _FOREST, _OF_FOREST),
}
OPERATORS.update({f"{DOMAIN}.{name}": schema.translate for name, schema in SCHEMAS.items()})
