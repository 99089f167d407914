.PHONY: demo test lint bench postgres

demo: postgres
	cargo run --locked -- demo

test: postgres
	cargo test --locked --workspace -- $(ARGS)

lint:
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings

# ARGS chooses scenarios and sizes: make bench ARGS=--help
BENCH_VENV = target/bench-venv
bench: postgres $(if $(filter --no-peers --help,$(ARGS)),,$(BENCH_VENV)/requirements.txt)
	@cargo bench --locked --bench ledger -- $(ARGS)

$(BENCH_VENV)/requirements.txt: benches/peers/requirements.txt
	python3 -m venv $(BENCH_VENV)
	$(BENCH_VENV)/bin/pip install --quiet --requirement $<
	cp $< $@

postgres:
	@scripts/ensure-postgres.sh
