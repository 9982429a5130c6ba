import uuid

from tests.servers import Server


class SqliteFiles(Server):
    scheme = "sqlite"

    def new_url(self):
        return f"sqlite:///{self.folder / uuid.uuid4().hex}.db"
