import gc


def pytest_collection_finish():
    gc.freeze()  # Or every full collection walks all that torch has imported.


def pytest_sessionfinish():
    gc.unfreeze()
