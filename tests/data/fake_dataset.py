"""The members of a Hugging Face `Dataset` that headscope may rely on."""


class Dataset:
    def __init__(self, rows):
        self._rows, self.reads = rows, 0
        self.column_names = list(rows[0])
        self.features = dict.fromkeys(rows[0])

    def __len__(self):
        return len(self._rows)

    def __getitem__(self, index):
        self.reads += 1
        return dict(self._rows[index])

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def to_list(self):
        raise AssertionError("a Dataset may be larger than the memory")
