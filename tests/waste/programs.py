"""Wasteful programs with their fixes, and thrifty ones.

A line that starts `#+` is added by the fix, and one that ends `#-` is removed by it: the edits that
opscope gives must do just that. `# at` marks the finding's location, and `# use` the line of the
last or first use. Loops over `step`, `epoch` and `trial` are also run three times as long.
"""

PRELUDE = """\
import collections, contextlib, copy, ctypes, gc, io, random, types, torch
from torch import nn
from torch.nn import functional as F
torch.manual_seed(0); random.seed(0)
def mlp(*n):
    return nn.Sequential(*(m for a, b in zip(n, n[1:]) for m in (nn.Linear(a, b), nn.ReLU())))
"""

LATE_FREE = {
    "kept_logits": """
        model = nn.Sequential(nn.Embedding(2000, 16), nn.Linear(16, 2000))
        opt = torch.optim.SGD(model.parameters(), lr=0.5)
        for step in range(4):
            tokens = torch.randint(0, 2000, (256,))
            logits = model(tokens)  # at
            loss = F.cross_entropy(logits, tokens)  # use
            #+del logits
            loss.backward()
            opt.step()
            opt.zero_grad()
    """,
    "logits_returned_with_the_loss": """
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.embed, self.head = nn.Embedding(2000, 16), nn.Linear(16, 2000)
            def forward(self, tokens):
                logits = self.head(self.embed(tokens))
                return logits, F.cross_entropy(logits, tokens)
        def main():
            model = Model()
            opt = torch.optim.AdamW(model.parameters())
            for step in range(4):
                tokens = torch.randint(0, 2000, (256,))
                logits, loss = model(tokens)  # at
                #+del logits
                loss.backward()
                opt.step()
                opt.zero_grad()
        main()
    """,
    "local_of_a_step_function": """
        model = nn.Linear(16, 2000)
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        def train_step(x, y):
            scores = model(x)  # at
            loss = F.cross_entropy(scores, y)
            hits = (scores.argmax(1) == y).sum()  # use
            #+del scores
            loss.backward()
            opt.step()
            opt.zero_grad()
            return hits.item()
        for step in range(4):
            train_step(torch.randn(256, 16), torch.randint(0, 2000, (256,)))
    """,
    "checkpoint": """
        file = io.BytesIO()
        torch.save({"model": mlp(256, 512, 256).state_dict(), "extra": torch.ones(99999)}, file)
        file.seek(0); gc.collect()  # torch 2.8 leaves what it saved in a cycle
        def read(): return torch.load(file)
        saved = read()  # at
        model = mlp(256, 512, 256)
        model.load_state_dict(saved["model"])  # use
        #+del saved
        opt = torch.optim.Adam(model.parameters())
        for step in range(4):
            model(torch.randn(8, 256)).sum().backward()
            opt.step()
            opt.zero_grad()
    """,
    "checkpoint_in_an_attribute": """
        file = io.BytesIO()
        torch.save(mlp(256, 512, 256).state_dict(), file)
        file.seek(0), gc.collect()  # torch 2.8 leaves what it saved in a cycle
        class Trainer:
            def __init__(self):
                self.state = torch.load(file)  # at
                self.model = mlp(256, 512, 256)
            def fit(self):
                self.model.load_state_dict(self.state)  # use
                #+self.state = None
                opt = torch.optim.Adam(self.model.parameters())
                for step in range(4):
                    self.model(torch.randn(8, 256)).sum().backward()
                    opt.step()
                    opt.zero_grad()
        trainer = Trainer()
        trainer.fit()
    """,
    "data_before_normalisation": """
        raw = torch.randn(2048, 128)  # at
        data = (raw - raw.mean(0)).div_(raw.std(0))  # use
        #+del raw
        model = mlp(128, 512, 1)
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(4):
            model(data[step::4]).sum().backward()
            opt.step()
            opt.zero_grad()
    """,
    "saving_limited_by_the_next_peak": """
        raw = torch.randn(2048, 128)  # at
        small = (raw * 2).sum(0)  # use
        #+del raw
        torch.ones(2048, 200).sum()
    """,
    "stale_batch": """
        def load(): return torch.randn(64, 3, 32, 32).clamp_(-1, 1)
        total = 0
        for step in range(4):
            batch = load()  # at
            total += batch.mean().item()  # use
            #+del batch
    """,
    "gradients_through_the_next_forward": """
        model = mlp(256, 256, 256, 256, 256, 256, 256)
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(4):
            loss = model(torch.randn(64, 64, 256).tanh().mean(0)).square().mean()
            opt.zero_grad()  # at
            loss.backward()
            opt.step()  # use
            #+opt.zero_grad()
    """,
    "gradients_of_a_step_written_by_hand": """
        model = mlp(256, 256, 256, 256, 256, 256, 256)
        for step in range(4):
            loss = model(torch.randn(64, 64, 256).tanh().mean(0)).square().mean()
            model.zero_grad()  # at
            loss.backward()
            for weight in model.parameters():
                weight.data.add_(weight.grad, alpha=-0.1)  # use
            #+model.zero_grad()
    """,
    "gradients_after_training": """
        model = mlp(512, 512, 512)
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(4):
            opt.zero_grad()
            model(torch.randn(8, 512)).sum().backward()
            opt.step()  # at
            #+opt.zero_grad()
        with torch.no_grad():
            model(torch.randn(1024, 512)).sum()
    """,
    "teacher_after_its_last_use": """
        teacher = mlp(64, 1024, 512, 64).requires_grad_(False)  # at
        x = torch.randn(256, 64)
        targets = teacher(x[:16]).repeat(16, 1)  # use
        #+del teacher
        student = mlp(64, 1024, 64)
        opt = torch.optim.Adam(student.parameters())
        for step in range(4):
            F.mse_loss(student(x), targets).backward()
            opt.step()
            opt.zero_grad()
    """,
    "locals_of_an_inference": """
        def attend(q, k, v):
            scores = q @ k.T  # at
            scaled = scores / 8  # use
            #+del scores
            return scaled.softmax(-1) @ v
        for step in range(3):
            q = torch.randn(512, 16)
            attend(q, q, q).sum()
    """,
    "attribute_kept_by_forward": """
        class Layer(nn.Module):
            def forward(self, x):
                weights = (x @ x.T).softmax(-1)  # at
                self.weights = weights  #-
                return weights @ x  # use
        model = nn.Sequential(*(Layer() for _ in range(4)))
        for step in range(3):
            model(torch.randn(256, 16)).sum()
    """,
    "retained_graph": """
        model = mlp(64, 512, 512, 512, 1)
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(4):
            loss = model(torch.randn(1024, 64)).mean()  # at
            loss.backward(retain_graph=True)  # use
            #+del loss
            opt.step()
            opt.zero_grad()
    """,
    "inference_with_a_graph": """
        model = mlp(64, 512, 512, 512, 512, 4)
        for step in range(4):
            x = torch.randn(512, 64)
            out = model(x)  # at #-
            #+with torch.no_grad():
            #+    out = model(x)
            best = out.argmax(1)
    """,
    "used_by_a_loop": """
        warmup = torch.randn(1024, 256)  # at
        total = torch.zeros(256)
        for chunk in range(4):
            total += warmup[chunk::4].sum(0)  # use
            total /= 2
        #+del warmup
        torch.randn(2048, 256).sum()
    """,
    "shape_read_after_the_last_use": """
        image = torch.randn(1024, 256)  # at
        mean = image.mean()  # use
        torch.ones(64).sum()
        rows = len(image) + image.shape[0]
        #+del image
        torch.randn(rows, 256).sum()
    """,
    "views_under_other_names": """
        tokens = torch.randn(1024, 257)  # at
        inputs, labels = tokens[:, :-1], tokens[:, 1:]
        batch = {"inputs": inputs}
        error = torch.dist(batch["inputs"], labels)  # use
        #+del tokens, inputs, batch, labels
        torch.randn(2048, 256).sum()
    """,
    "loss_taken_from_the_outputs": """
        head = nn.Linear(16, 2000)
        def model(x, y):
            logits = head(x)
            return types.SimpleNamespace(logits=logits, loss=F.cross_entropy(logits, y))
        for step in range(4):
            outputs = model(torch.randn(256, 16), torch.randint(0, 2000, (256,)))  # at
            loss = outputs.loss
            #+del outputs
            loss.backward()
            if step == 9:
                print(loss.item())
    """,
    "same_name_in_other_scopes": """
        model = nn.Linear(16, 2000)
        def report(logits): print(logits.sum())
        for step in range(4):
            with torch.autocast("cpu", enabled=False):
                logits = model(torch.randn(256, 16))  # at
                loss = F.cross_entropy(logits, torch.randint(0, 2000, (256,)))  # use
                #+del logits
            loss.backward()
            if step == 9:
                report(sum(logits for logits in [loss, loss]))
    """,
    "global_of_a_function_that_is_done": """
        table = torch.randn(1024, 256)  # at
        def lookup(row): return table[row].sum()
        if random.random() > 2:
            lookup(0)
        lookup(1)  # use
        #+del table
        torch.randn(2048, 256).sum()
    """,
    "loaded_in_a_branch": """
        if random.random() < 2:
            saved = {"weights": torch.randn(1024, 256), "step": 3}  # at
            weights = saved["weights"]
            start = saved["step"]
        if random.random() < 2:
            weights.sum()  # use
        #+saved = weights = None
        for turn in range(start):
            torch.randn(2048, 256).sum()
    """,
    "deleted_later": """
        first = torch.randn(1024, 256)  # at
        first.sum()  # use
        #+first = None
        torch.randn(2048, 256).sum()
        del first
    """,
    "statement_of_several_lines": """
        first = torch.randn(  # at
            1024, 256
        )
        if first.sum() > 1e9: print(f"{first.max()!s:>{len(first)}}")  # use
        #+del first
        torch.randn(2048, 256).sum()
    """,
    "wrapped_in_a_data_set": """
        rows = torch.randn(1024, 256)  # at
        data = torch.utils.data.TensorDataset(rows)
        data[:][0].sum()  # use
        #+del rows, data
        torch.randn(2048, 256).sum()
    """,
    "given_to_a_meter": """
        class Meter:
            def update(self, scores): self.best = scores.max().item()
        model, meter = nn.Linear(16, 2000), Meter()
        for step in range(4):
            logits = model(torch.randn(256, 16))  # at
            loss = F.cross_entropy(logits, torch.randint(0, 2000, (256,)))
            meter.update(logits)  # use
            #+del logits
            loss.backward()
    """,
    "attribute_that_one_method_needed": """
        class Trainer:
            def resume(self):
                self.saved = {"weights": torch.randn(1024, 256), "step": 2}  # at
                self.scale = self.saved["weights"].std()  # use
                self.start = self.saved["step"]
                #+del self.saved
            def fit(self):
                torch.randn(self.start * 1024, 256).sum()
        trainer = Trainer()
        trainer.resume()
        trainer.fit()
    """,
    "in_a_cycle": """
        gc.disable()
        node = {"value": torch.randn(1024, 256)}  # at
        node["self"] = node
        node["value"].sum()  # use
        #+del node; gc.collect()
        torch.randn(2048, 256).sum()
        node = None
        other = gc.enable(), gc.collect()
    """,
    "graph_that_no_variable_holds": """
        model = mlp(8, 512, 512, 512, 512, 512, 4)
        def handle(rows):
            return model(torch.randn(rows, 8)).argmax(1).tolist()  # at #-
            #+with torch.no_grad():
            #+    return model(torch.randn(rows, 8)).argmax(1).tolist()
        for step in range(4):
            print(handle(1024 + step)[:3])
    """,
    "kept_after_it_is_saved": """
        embeddings = torch.randn(1024, 256)  # at
        torch.save(embeddings, io.BytesIO())  # use
        #+del embeddings
        gc.collect()
        torch.randn(2048, 256).sum()
    """,
    "batch_from_a_loader": """
        class Images(torch.utils.data.Dataset):
            def __len__(self): return 64
            def __getitem__(self, index): return torch.randn(3, 64, 64), index
        for images, labels in torch.utils.data.DataLoader(Images(), 16):  # at
            mean = images.mean()  # use
            #+del images, labels
    """,
    "weights_in_full_precision": """
        weights = {name: torch.randn(256, 256) for name in "abcd"}  # at
        halves = {name: weight.bfloat16() for name, weight in weights.items()}  # use
        #+del weights
        for step in range(3):
            sum(half.repeat(8, 1) for half in halves.values())
    """,
    "evaluation_between_epochs": """
        model = mlp(64, 512, 512)
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        for epoch in range(3):
            for step in range(3):
                model(torch.randn(512, 64)).sum().backward()
                opt.step()
                opt.zero_grad()
            with torch.no_grad():
                predictions = model(torch.randn(256, 64))  # at
            score = predictions.mean().item()  # use
            #+del predictions
    """,
    "loss_in_a_helper": """
        model = nn.Linear(16, 2000)
        def predict(x): return model(x)
        def loss_of(scores, y): return F.cross_entropy(scores, y)
        for step in range(4):
            scores = predict(torch.randn(256, 16))  # at
            loss = loss_of(scores, torch.randint(0, 2000, (256,)))  # use
            #+del scores
            loss.backward()
    """,
    "last_logits_of_a_generation": """
        embed, head = nn.Embedding(2000, 16), nn.Linear(16, 2000)
        tokens = torch.randint(0, 2000, (128,))
        with torch.no_grad():
            for step in range(6):
                logits = head(embed(tokens))  # at
                best = logits[-1].argmax(0, keepdim=True)  # use
                #+del logits
                tokens = torch.cat([tokens, best])
    """,
    "checkpoint_that_the_optimizer_adopts": """
        def pretrained():
            model, file = mlp(256, 512, 256), io.BytesIO()
            opt = torch.optim.Adam(model.parameters())
            model(torch.ones(256)).sum().backward(), opt.step()
            torch.save({"model": model.state_dict(), "opt": opt.state_dict()}, file)
            return io.BytesIO(file.getvalue())
        saved = torch.load(pretrained())  # at
        model = mlp(256, 512, 256)
        opt = torch.optim.Adam(model.parameters())
        model.load_state_dict(saved["model"])  # use
        opt.load_state_dict(saved["opt"])
        #+del saved
        for step in range(3):
            model(torch.randn(64, 256)).sum().backward()
            opt.step()
            opt.zero_grad()
    """,
    "chunks_after_their_concatenation": """
        parts = []
        for part in range(8):
            parts.append(torch.randn(128, 256))  # at
        data = torch.cat(parts)  # use
        #+del parts
        data.repeat(3, 1).sum()
    """,
    "raw_data_in_a_data_set": """
        class Rows(torch.utils.data.Dataset):
            def __init__(self):
                self.raw = torch.randn(1024, 256)  # at
                self.rows = self.raw / 2  # use
                #+del self.raw
            def __len__(self): return 4
            def __getitem__(self, index): return self.rows[index::4]
        for batch in torch.utils.data.DataLoader(Rows(), None):
            batch.repeat(12, 1).sum()
    """,
    "every_hidden_state": """
        layers = [nn.Linear(64, 64).requires_grad_(False) for _ in range(6)]
        def encode(x):
            states = []
            for layer in layers:
                x = layer(x).relu()  # at
                states.append(x)  #-
            return x.mean()
        for step in range(3):
            encode(torch.ones(2048, 64)).item()
    """,
    "only_the_last_state_is_read": """
        layers = [nn.Linear(64, 64).requires_grad_(False) for _ in range(6)]
        def encode(x):
            states = []
            for layer in layers:
                x = layer(x).relu()  # at
                states.append(x)  #-
                #+states[:] = [x]
            return states[-1].mean()
        for step in range(3):
            encode(torch.ones(2048, 64)).item()
    """,
    "every_hidden_state_beside_the_input": """
        layers = [nn.Linear(64, 64).requires_grad_(False) for _ in range(6)]
        def encode(x):
            states = []
            for layer in layers:
                x = layer(x).relu()  # at
                states.append(x)  #-
            return x.mean()
        batch = torch.ones(2048, 64)
        for step in range(3):
            (encode(batch) + batch[0]).sum()
    """,
    "detached_results_in_a_list": """
        model, history = nn.Linear(8, 256), []
        for step in range(3):
            y = model(torch.ones(512, 8)).relu()  # at
            history.append(y.detach())
        torch.stack(history).sum()  # use
        #+y = history = None
        torch.ones(4096, 256).sum()
    """,
    "made_by_a_method_for_the_constructor": """
        class Corpus:
            def __init__(self):
                self.tokens = self.read()  # at
                #+del self.tokens
            def read(self):
                return torch.ones(1024, 256)
        corpus = Corpus()
        torch.ones(2048, 256).sum()
    """,
    "predictions_returned_by_each_step": """
        model = nn.Linear(16, 2000)
        def train_step():
            logits = model(torch.randn(256, 16))
            loss = F.cross_entropy(logits, torch.randint(0, 2000, (256,)))
            loss.backward()
            model.zero_grad()
            return loss.item(), logits.detach()
        for step in range(4):
            loss, predictions = train_step()  # at
            #+del loss, predictions
    """,
    "one_sweep_trial_after_another": """
        for trial in range(3):
            features = torch.randn(1024, 256)  # at
            gram = features.T @ features  # use
            #+del features
            torch.outer(gram[0].repeat(4), gram[0].repeat(4)).sum()
    """,
}

EARLY_ALLOC = {
    "test_set": """
        model = mlp(128, 1024, 1)
        test = torch.ones(2048, 128)  # at #-
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(4):
            model(torch.randn(256, 128)).sum().backward()
            opt.step()
            opt.zero_grad()
        #+test = torch.ones(2048, 128)
        with torch.no_grad():
            for part in range(0, 2048, 64):
                scores = model(test[part : part + 64])  # use
                scores.sum()
    """,
    "normalised_over_two_lines": """
        test = torch.ones(2048, 128)  #-
        test = test / 2  # at #-
        torch.randn(4096, 256).sum()
        #+test = torch.ones(2048, 128)
        #+test = test / 2
        test.sum()  # use
    """,
    "random_with_no_draws_between": """
        test = torch.randn(1024, 256)  # at #-
        torch.ones(4096, 256).sum()
        #+test = torch.randn(1024, 256)
        test.sum()  # use
    """,
    "result_buffer": """
        results = torch.empty(1024, 256)  # at #-
        summary = torch.randn(2048, 512).sum(0)
        #+results = torch.empty(1024, 256)
        torch.mul(summary[:256].expand(1024, 256), 2, out=results)  # use
        results.sum()
    """,
    "update_made_at_the_top_of_the_step": """
        model = mlp(256, 512, 256)
        for step in range(4):
            update = torch.full((512, 256), 0.001)  # at #-
            model(torch.randn(1024, 256)).sum().backward()
            #+update = torch.full((512, 256), 0.001)
            model[0].weight.data.add_(update)  # use
            #+del update
            model.zero_grad()
    """,
}

IDLE = {
    "validation_set": """
        def make(): return torch.ones(2048, 128)
        model = mlp(128, 1024, 1)
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        held_out = make()  # at #-
        for step in range(16):
            model(torch.randn(256, 128)).sum().backward()
            opt.step()
            opt.zero_grad()
            if step % 5 == 4:
                #+held_out = make()
                held_out.mean()  # use
                #+del held_out
    """,
    "averaged_model": """
        model = mlp(256, 512, 256)
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        average = copy.deepcopy(model)  # at #-
        for step in range(16):
            model(torch.randn(1024, 256)).sum().backward()
            opt.step()
            opt.zero_grad()
            if step % 5 == 4:
                #+average = copy.deepcopy(model)
                with torch.no_grad():
                    torch._foreach_lerp_([*average.parameters()], [*model.parameters()], 0.1)  # use
                #+del average
    """,
    "scratch_buffer": """
        scratch = torch.empty(1024, 256)  # at #-
        for step in range(4):
            #+scratch = torch.empty(1024, 256)
            scratch.normal_()  # use
            mean = scratch.mean()
            #+del scratch
            (torch.ones(2048, 256) * mean).sum()
    """,
    "gradients_kept_as_zeros": """
        model = mlp(256, 256, 256, 256, 256, 256, 256)
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(4):
            model(torch.randn(1024, 256)).square().mean().backward()
            opt.step()
            opt.zero_grad(set_to_none=False)  # at #-
            #+opt.zero_grad()
    """,
}

THRIFTY = {
    "training": """
        model = mlp(256, 512, 512, 10)
        opt = torch.optim.Adam(model.parameters())
        for step in range(6):
            F.cross_entropy(model(torch.randn(64, 256)), torch.randint(0, 10, (64,))).backward()
            opt.step()
            opt.zero_grad()
        torch.randn(2048, 1024).sum()
    """,
    "accumulation_and_checkpointing": """
        from torch.utils.checkpoint import checkpoint
        blocks = nn.ModuleList(mlp(128, 512, 128) for _ in range(3))
        opt = torch.optim.SGD(blocks.parameters(), lr=0.1, momentum=0.9)
        def loss_of(x):
            for block in blocks:
                x = checkpoint(block, x, use_reentrant=False)
            return x.sum()
        for step in range(6):
            loss_of(torch.randn(256, 128)).backward()
            if step % 2:
                opt.step()
                opt.zero_grad()
    """,
    "used_through_numpy": """
        table = torch.randn(1024, 256)
        array = table.numpy()
        shared = torch.from_numpy(array.copy())
        shared.sum()
        torch.randn(2048, 256).sum()
        array.sum()
    """,
    "filled_through_a_pointer": """
        raw = torch.empty(1024, 256)
        ctypes.memset(raw.data_ptr(), 0, raw.nbytes)
        torch.randn(2048, 256).sum()
        raw.sum()
    """,
    "best_weights_saved_at_the_end": """
        model = mlp(256, 512, 256)
        best = copy.deepcopy(model.state_dict())
        model[0].weight.data.add_(1)
        model(torch.randn(1024, 256)).sum().backward()
        torch.save(best, io.BytesIO())
    """,
    "replay_buffer": """
        memory = collections.deque(maxlen=12)
        for step in range(40):
            memory.append(torch.randn(64, 256))
            torch.stack(random.sample(list(memory), min(2, len(memory)))).sum()
    """,
    "batches_made_ahead": """
        batches = [torch.randn(256, 128) for _ in range(8)]
        model = mlp(128, 256, 1)
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        for epoch in range(2):
            for batch in batches:
                model(batch).sum().backward()
                opt.step()
                opt.zero_grad()
    """,
    "outputs_gathered_for_later": """
        weight, outputs = torch.randn(64, 256), []
        for step in range(8):
            outputs.append(torch.randn(256, 64) @ weight)
        torch.cat(outputs).sum()
    """,
    "read_by_a_forked_worker": """
        samples = [torch.randn(64, 256) for _ in range(8)]
        labels = torch.randn(8, 64, 256)
        pairs = torch.utils.data.StackDataset(samples, labels)
        for x, y in torch.utils.data.DataLoader(
            pairs, sampler=[0, 1], num_workers=1, multiprocessing_context="fork"
        ):
            (x * y).repeat(8, 1, 1).sum()
    """,
    "parts_of_a_sparse_tensor": """
        index, values = torch.randint(500, (2, 20000)), torch.rand(20000)
        edges = torch.sparse_coo_tensor(index, values, (500, 500), check_invariants=False)
        for step in range(3):
            torch.sparse.mm(edges, torch.randn(500, 256)).sum()
    """,
    "sparse_gradients": """
        table = nn.Embedding(500, 64, sparse=True)
        opt = torch.optim.SparseAdam(table.parameters())
        for step in range(3):
            table(torch.randint(500, (4096,))).pow(2).sum().backward()
            opt.step()
            opt.zero_grad()
    """,
    "unused_layer_of_a_model": """
        model = nn.ModuleDict({"body": mlp(128, 128), "pooler": mlp(512, 512)})
        with torch.no_grad():
            for step in range(5):
                model["body"](torch.randn(1024, 128)).sum()
    """,
    "teacher_in_use": """
        teacher, student = mlp(64, 1024, 64).requires_grad_(False), mlp(64, 1024, 64)
        opt = torch.optim.SGD(student.parameters(), lr=0.1)
        x = torch.randn(256, 64)
        for step in range(5):
            F.mse_loss(student(x), teacher(x)).backward()
            opt.step()
            opt.zero_grad()
    """,
    "a_short_wait": """
        table = torch.randn(1024, 256)
        table.sum()
        torch.randn(2048, 256).sum()
        table.sum()
    """,
    "made_from_what_then_changes": """
        state = torch.randn(1024, 256)
        before = state.clone()
        state.add_(torch.randn(1024, 256))
        torch.equal(before, state)
    """,
    "under_two_percent": """
        small = torch.randn(80, 64)
        small.sum()
        torch.randn(1024, 256).sum()
    """,
    "an_equal_peak_elsewhere": """
        torch.randn(2048, 256).sum()
        kept = torch.randn(1024, 256)
        kept.sum()
        torch.randn(1025, 256).sum()
    """,
}

# In each, a fix that the recording alone would suggest breaks the program or frees nothing.
_TRAINING = """
        model, labels = nn.Linear(16, 2000), torch.randint(0, 2000, (256,))
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
"""
_TABLE = """
        table = torch.randn(1024, 256)
        table.sum()
"""
NEEDED = {
    "logged_now_and_then": _TRAINING
    + """
        for step in range(4):
            logits = model(torch.randn(256, 16))
            loss = F.cross_entropy(logits, labels)
            loss.backward()
            if step == 9: print(logits.max())
    """,
    "returned_with_the_loss": _TRAINING
    + """
        def forward(x):
            scores = model(x)
            return scores, F.cross_entropy(scores, labels)
        for step in range(4):
            logits, loss = forward(torch.randn(256, 16))
            loss.backward()
            if step == 9:
                print(f"{logits.max()}")
    """,
    "read_in_the_next_turn": _TRAINING
    + """
        for step in range(4):
            if step == 9:
                print(logits.max())
            logits = model(torch.randn(256, 16))
            F.cross_entropy(logits, labels).backward()
    """,
    "shape_read_after_backward": _TRAINING
    + """
        for step in range(4):
            logits = model(torch.randn(256, 16))
            loss = F.cross_entropy(logits, labels)
            loss.backward()
            print(logits.shape)
    """,
    "only_viewed_later": _TABLE
    + """
        torch.randn(2048, 256).sum()
        canvas = torch.zeros_like(table[0])
    """,
    "global_of_a_function": _TABLE
    + """
        def inner(): return table.max()
        def outer(): return inner()
        for step in range(2):
            torch.randn(2048, 256).sum()
            if step == 5:
                outer()
    """,
    "global_of_a_method": _TABLE
    + """
        class Probe:
            def run(self): return table.max()
        for step in range(2):
            torch.randn(2048, 256).sum()
            step == 5 and Probe().run()
    """,
    "closure": """
        def main():
            table = torch.randn(1024, 256)
            hooks = [lambda: table.max()]
            table.sum()
            for step in range(2):
                torch.randn(2048, 256).sum()
                step == 5 and hooks[0]()
        main()
    """,
    "lazy_generator": """
        table = torch.randn(1024, 256)
        rows = (table[row] for row in range(9))
        table.sum()
        for step in range(2):
            torch.randn(2048, 256).sum()
            step == 5 and next(rows)
    """,
    "through_globals": _TABLE
    + """
        torch.randn(2048, 256).sum()
        print(globals()["table"].shape)
    """,
    "alias": _TABLE
    + """
        backup = {"table": table.view(-1)}
        for step in range(2):
            torch.randn(2048, 256).sum()
            if step == 5:
                backup["table"].max()
    """,
    "kept_by_a_function": _TABLE
    + """
        kept = []
        def keep(value): kept.append(value)
        keep(table)
        torch.randn(2048, 256).sum()
    """,
    "cached_by_its_maker": """
        cache = {}
        def load():
            cache["table"] = torch.randn(1024, 256)
            return cache["table"]
        table = load()
        table.sum()
        torch.randn(2048, 256).sum()
    """,
    "exception_handler": _TABLE
    + """
        try:
            for step in range(2):
                torch.randn(2048, 256).sum() * (1 / (5 - step))
        except ZeroDivisionError:
            table.max()
    """,
    "finally": _TABLE
    + """
        try:
            torch.randn(2048, 256).sum()
            table = None
        finally:
            print(table is None)
    """,
    "attribute_of_a_method_that_did_not_run": """
        class Agent:
            def __init__(self):
                self.initial = torch.randn(1024, 256)
                self.scale = self.initial.std()
            def reset(self): return self.initial.max()
        agent = Agent()
        for step in range(2):
            torch.randn(2048, 256).sum()
            if step == 5:
                agent.reset()
    """,
    "attribute_of_a_method_that_may_run_again": """
        class Trainer:
            def __init__(self):
                self.state = torch.randn(1024, 256)
            def fit(self):
                self.state.sum()
                torch.randn(2048, 256).sum()
        trainer = Trainer()
        for trial in range(1):
            trainer.fit()
    """,
    "best_weights": """
        model = mlp(256, 512, 256)
        for epoch in range(2):
            best = copy.deepcopy(model.state_dict())
            model(torch.randn(1024, 256)).sum().backward()
        if epoch > 3:
            model.load_state_dict(best)
    """,
    "teacher_for_a_later_phase": """
        teacher = mlp(256, 512, 256).requires_grad_(False)
        teacher(torch.ones(256)).sum()
        for step in range(2):
            torch.randn(2048, 256).sum()
            if step > 3:
                teacher(torch.ones(256)).sum()
    """,
    "gradients_logged_now_and_then": """
        model = mlp(256, 256, 256, 256, 256, 256, 256)
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(4):
            loss = model(torch.randn(64, 64, 256).tanh().mean(0)).square().mean()
            opt.zero_grad()
            loss.backward()
            opt.step()
            if step == 9:
                print(model[0].weight.grad.norm())
    """,
    "gradients_left_over_from_accumulating": """
        model = mlp(256, 512, 256)
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(5):
            model(torch.randn(8, 256)).sum().backward()
            if step % 2:
                opt.step()
                opt.zero_grad()
        torch.randn(2048, 256).sum()
    """,
    "trained_on_in_a_later_step": """
        model = mlp(64, 512, 512, 512, 512, 4)
        def learn(loss): loss.backward()
        def main():
            learn(model(torch.ones(64)).sum())
            model.zero_grad()
            for step in range(2):
                loss = model(torch.randn(512, 64)).sum()
                if step > 3:
                    learn(loss)
        main()
    """,
    "class_attribute": """
        class Tables:
            first = torch.randn(1024, 256)
            first.sum()
            torch.randn(2048, 256).sum()
        print(Tables.first.shape)
    """,
    "backward_in_a_later_step": """
        model = mlp(64, 512, 512, 512, 512, 4)
        for step in range(2):
            loss = model(torch.randn(512, 64)).sum()
            if step > 3:
                (loss / 2).backward()
    """,
    "loss_that_backward_only_views": """
        weight = torch.ones(256, requires_grad=True)
        loss = (torch.ones(64, 256) * weight).square().sum(0)
        loss.backward(torch.ones(256))
        torch.randn(2048, 256).sum()
        loss.sum()
    """,
    "random_numbers_in_their_order": """
        test = torch.randn(1024, 256)
        torch.randn(2048, 256).sum()
        test.sum()
    """,
    "shape_read_before_the_first_use": """
        test = torch.ones(1024, 256)
        torch.ones(2 * len(test), 256).sum()
        test.sum()
    """,
    "made_from_a_name_that_changes": """
        value = 1.0
        test = torch.full((1024, 256), value)
        value += 1
        torch.ones(2048, 256).sum()
        test.sum()
    """,
    "made_from_an_iterator": """
        values = iter([1.0, 2.0])
        def make(): return torch.full((1024, 256), next(values))
        test = make()
        torch.full((2048, 256), next(values)).sum()
        test.sum()
    """,
    "used_early_in_a_longer_run": """
        test = torch.ones(1024, 256)
        for step in range(2):
            torch.ones(2048, 256).sum()
            if step == 5:
                test.max()
        test.sum()
    """,
    "scratch_that_is_sometimes_read_later": """
        scratch = torch.empty(1024, 256)
        for step in range(2):
            scratch.normal_().sum()
            torch.ones(2048, 256).sum()
            if step == 5:
                scratch.max()
    """,
    **{
        f"escaped_through_{name}": _TABLE
        + f"""
        handle = {expression}
        torch.randn(2048, 256).sum()
    """
        for name, expression in {
            "a_pointer": "table.sum(), ctypes.c_void_p(table.data_ptr())",
            "dlpack": "table.sum(), torch.utils.dlpack.to_dlpack(table)",
            "its_storage": "table.sum(), table.untyped_storage()",
        }.items()
    },
}
