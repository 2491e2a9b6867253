from support import report, run_program

PERSISTENT = """
    import torch
    from torch.utils.data import DataLoader

    if __name__ == "__main__":
        options = {"persistent_workers": True, "multiprocessing_context": "spawn"}
        loader = DataLoader(torch.ones(16, 4), 8, num_workers=1, **options)
        print(sum(loader))
"""


def test_a_worker_that_a_normal_exit_ends_leaves_the_recording_complete(tmp_path):
    result = report(run_program(tmp_path, PERSISTENT, "-q", "--steps", "0")[0])
    assert result["caveats"]  # of --steps, which is no sign of a loss
    assert len(result["processes"]) == 2
    assert result["source"]["complete"] and not result["findings"]
