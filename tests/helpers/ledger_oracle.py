"""The staleness contract, stated again the slow way. It imports nothing from asyncrl."""


class Oracle:
    def __init__(self, rows, batch, bound, ahead, waits, retries, steps):
        self.batch, self.bound, self.ahead, self.waits = batch, bound, ahead, waits
        self.retries, self.steps = retries, steps
        self.fresh = list(rows)
        self.again = []
        self.leases = {}  # id: {"row", "born", "ready"}
        self.failures = dict.fromkeys(rows, 0)
        self.outcomes = {}
        self.in_training = []
        self.started = 0

    def schedulable(self, births, first_batch):
        """Deal the groups into batches, oldest first, and see that none is dealt too late."""
        return not self.waits or all(
            first_batch + place // self.batch - born <= self.bound
            for place, born in enumerate(sorted(births))
        )

    def next_lease(self, version):
        """The row that a generator at this version must be given, or None."""
        queue = self.again + self.fresh
        count = len(self.leases) + 1
        allowed = (
            self.started - version <= self.bound
            and count + self.started * self.batch <= (version + 1 + self.ahead) * self.batch
            and (self.steps is None or count + self.started * self.batch <= self.steps * self.batch)
            and self.schedulable([version] + [lease["born"] for lease in self.leases.values()], self.started)
        )
        return queue[0] if queue and allowed else None

    def lease(self, lease_id, row, version):
        (self.again if self.again else self.fresh).remove(row)
        self.leases[lease_id] = {"row": row, "born": version, "ready": False}

    def bring_forward(self, row):
        """A ranked row changes places with the next new one, which must be of its source and epoch."""
        assert row in self.fresh, "taken twice"
        (epoch, _, source), place = self.fresh[0], self.fresh.index(row)
        assert (row[0], row[2]) == (epoch, source), "the sources' turns have changed"
        self.fresh[0], self.fresh[place] = row, self.fresh[0]

    def skip(self, row):
        self.bring_forward(row)
        self.outcomes[self.fresh.pop(0)] = "skipped"

    def result(self, lease_id, kind):
        lease = self.leases.get(lease_id)
        if lease is None or lease["ready"]:
            return
        if kind == "finish":
            lease["ready"] = True
            return
        del self.leases[lease_id]
        row = lease["row"]
        if kind == "revoke":
            self.again.append(row)
            return
        self.failures[row] += 1
        if kind == "filter":
            self.outcomes[row] = "filtered"
        elif self.failures[row] > self.retries:
            self.outcomes[row] = "failed"
        else:
            self.again.append(row)

    def retry(self, row):
        """A failed row is as if it had never been tried."""
        del self.outcomes[row]
        self.failures[row] = 0
        self.again.append(row)

    def start_step(self):
        """The ids of the batch that must start now, if any."""
        order = sorted(self.leases, key=lambda key: (self.leases[key]["born"], self.leases[key]["row"]))
        chosen = [key for key in order if self.leases[key]["ready"]][: self.batch]
        rest = [key for key in order if key not in chosen]
        is_last = not (rest or self.fresh or self.again)
        if self.in_training or not chosen or (len(chosen) < self.batch and not is_last):
            return []
        if not self.schedulable([self.leases[key]["born"] for key in rest], self.started + 1):
            return []
        self.batch_leases = {key: self.leases.pop(key) for key in chosen}
        self.in_training = [lease["row"] for lease in self.batch_leases.values()]
        self.started += 1
        for key in rest:
            if self.started - self.leases[key]["born"] > self.bound:
                self.outcomes[self.leases.pop(key)["row"]] = "stale"
        return chosen

    def end_step(self):
        self.outcomes |= dict.fromkeys(self.in_training, "trained")
        self.in_training = []

    def restart(self, batch, bound, ahead, waits, steps):
        """Everything in flight is lost, and the rules change."""
        if self.in_training:
            self.leases |= self.batch_leases
            self.in_training = []
            self.started -= 1
        self.batch, self.bound, self.ahead, self.waits, self.steps = batch, bound, ahead, waits, steps
        before, self.leases = self.leases, {}
        self.again[:0] = [lease["row"] for lease in before.values() if not lease["ready"]]
        for key in sorted(before, key=lambda key: (before[key]["born"], before[key]["row"])):
            if before[key]["ready"]:
                births = [lease["born"] for lease in (*self.leases.values(), before[key])]
                if (
                    self.started - births[-1] <= bound
                    and (steps is None or len(births) + self.started * batch <= steps * batch)
                    and self.schedulable(births, self.started)
                ):
                    self.leases[key] = before[key]
                else:
                    self.again.append(before[key]["row"])

    def stop(self):
        left = self.in_training + self.again + [lease["row"] for lease in self.leases.values()]
        self.outcomes |= dict.fromkeys(left, "unused")
