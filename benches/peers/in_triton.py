"""The model that Triton's Python backend loads."""

from typing import Any

import triton_python_backend_utils as backend  # Triton adds its classes after this import
from inference import Model, Settings


class TritonPythonModel:
    def initialize(self, _: object) -> None:
        self.model = Model(Settings.inherited())

    def execute(self, requests: list[Any]) -> list[Any]:
        arrays = [backend.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        rows = self.model.answer([array.item() if self.model.reads_text else array.tobytes() for array in arrays])
        return [backend.InferenceResponse([backend.Tensor("y", row)]) for row in rows[:, None]]
