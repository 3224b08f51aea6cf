"""The mosec server: bytes in, and floats out as bytes."""

from typing import Any

import mosec
from inference import Model, Settings

SETTINGS = Settings.inherited()


class Handler(mosec.Worker):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.model = Model(SETTINGS)

    def deserialize(self, data: bytes) -> bytes:
        return data

    def forward(self, data: Any) -> Any:
        # Without batching, mosec passes the input itself instead of a list.
        return self.model.answer([data])[0] if SETTINGS.batch == 1 else list(self.model.answer(data))

    def serialize(self, row: Any) -> Any:
        return row.tobytes()


if __name__ == "__main__":
    server = mosec.Server()
    server.append_worker(Handler, num=SETTINGS.workers, max_batch_size=SETTINGS.batch, max_wait_time=1)
    server.run()
