.PHONY: demo dist test lint bench chaos planted postgres

demo: postgres
	cargo run --locked -- demo

# An archive, a wheel and an npm package, in dist/. It needs Python 3.9, for a linker that can aim at an old Linux.
DIST_VENV = target/dist-venv
dist: $(DIST_VENV)/requirements.txt
	$(DIST_VENV)/bin/python scripts/dist.py

$(DIST_VENV)/requirements.txt: scripts/dist-requirements.txt
	python3 -m venv $(DIST_VENV)
	$(DIST_VENV)/bin/pip install --quiet --requirement $<
	cp $< $@

test: postgres
	cargo test --locked --workspace -- $(ARGS)

lint:
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings

# ARGS chooses scenarios and sizes: make bench ARGS=--help
BENCH_VENV = target/bench-venv
RESTATE = benches/peers/node_modules/@restatedev/restate-server
# Peers check for updates, so a run with them gets a network that has only loopback.
ALONE = $(filter --no-peers --help,$(ARGS))
CUT_OFF = --config 'target."cfg(unix)".runner = "scripts/loopback-only.sh"'
bench: postgres $(if $(ALONE),,$(BENCH_VENV)/requirements.txt $(RESTATE))
	@cargo bench --locked $(if $(ALONE),,$(CUT_OFF)) --bench ledger -- $(ARGS)

$(BENCH_VENV)/requirements.txt: benches/peers/requirements.txt
	python3 -m venv $(BENCH_VENV)
	$(BENCH_VENV)/bin/pip install --quiet --requirement $<
	cp $< $@

$(RESTATE): benches/peers/package.json
	cd benches/peers && npm install --silent
	touch $@

# SEED chooses the orders and the faults: make chaos SEED=7
SEED = 1
chaos: postgres
	ADCP_CHAOS=full ADCP_CHAOS_SEED=$(SEED) cargo test --locked --workspace --release --test chaos -- --nocapture

planted: postgres
	@scripts/catch-planted.sh

postgres:
	@scripts/ensure-postgres.sh
