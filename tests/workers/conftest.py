import pytest
import torch


@pytest.fixture
def seeded_on_one_thread():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on a busy machine, threads that wait for each other make small updates crawl
    yield
    torch.set_num_threads(threads)
