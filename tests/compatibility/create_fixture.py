"""Create a workspace fixture with a released Morrow, and record what that release answers.

Run it with the Python of the release's own environment: `python create_fixture.py OUTPUT_DIRECTORY`. It uses only the
documented interfaces, so it works with any release. All data is made up.
"""

import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from datetime import date, timedelta
from pathlib import Path

import httpx
import numpy as np
import polars as pl
from morrow.ranking import Recommender

MORROW = Path(sys.executable).with_name("morrow")
FIRST_DAY = date(2024, 3, 1)
USERS = [f"kundé-{index:03}" for index in range(150)]
ITEMS = [f"crème-{index:02}" if index % 2 else f"{index:04}" for index in range(60)]
FORGOTTEN_USER = USERS[7]
SETTINGS = {
    "events.timezone": "Europe/Berlin",
    "objectives.retention_days": 3,
    "objectives.training_days": 7,
    "objectives.trees": 30,
    "policy.dimensions": 16,
    "features.dimensions": 8,
    "gate.conversion_margin": 0.05,
}


def write_orders(root, day_index):
    """Write one day's orders as a German spreadsheet saves them. Every tenth row is repeated."""
    day, rng = FIRST_DAY + timedelta(day_index), np.random.default_rng(day_index)
    lines = []
    for user in np.flatnonzero(rng.random(len(USERS)) < 0.5):
        for item in {(7 * user + rng.integers(5 if rng.random() < 0.85 else 60)) % 60 for _ in range(3)}:
            value = f"{2 + item / 10:.2f} EUR".replace(".", ",")
            lines.append(f"{USERS[user]};{ITEMS[item]};{day:%d.%m.%Y} {9 + user // 60:02}:{user % 60:02};{value}")
    text = "\r\n".join(["Kunde;Artikel;Zeit;Betrag", *lines, *lines[::10], ""])
    (root / "source" / "orders" / f"{day}.csv").write_bytes(text.encode("cp1252"))


def write_items(root):
    """Write an items table that lacks the last 15 items."""
    lines = [f"{item};Tarte n° {n};Käse {n // 10};Hof {n % 4}" for n, item in enumerate(ITEMS[:45])]
    text = "\r\n".join(["item_id;name;category;provider_id", *lines, ""])
    (root / "source" / "items.csv").write_bytes(text.encode("cp1252"))


def run_morrow(root, *arguments):
    command = [MORROW, *map(str, arguments)]
    return subprocess.run(command, cwd=root, check=True, stdout=subprocess.PIPE, text=True).stdout


def log_traffic(root, day):
    """Serve ten users on `day`, and post an order of each one's first item."""
    with subprocess.Popen([MORROW, "serve", "--port", "0"], cwd=root, stdout=subprocess.PIPE, text=True) as server:
        url = next(match[0] for line in server.stdout if (match := re.search(r"http://127\.0\.0\.1:\d+", line)))
        for user in USERS[:10]:
            request = {"user_id": user, "k": 3, "timestamp": f"{day}T14:00:00Z"}
            response = httpx.post(f"{url}/v1/recommend", json=request, timeout=120).raise_for_status().json()
            order = {"event": "order", "user_id": user, "item_id": response["items"][0]["item_id"], "value": 4.5}
            order |= {"timestamp": f"{day}T14:05:00Z", "request_id": response["request_id"]}
            httpx.post(f"{url}/v1/events", json={"events": [order]}).raise_for_status()
        server.terminate()


def create_workspace(root):
    (root / "source" / "orders").mkdir(parents=True)
    write_items(root)
    for day_index in range(21):
        write_orders(root, day_index)
    columns = {"user_id": "Kunde", "item_id": "Artikel", "timestamp": "Zeit", "value": "Betrag"}
    flags = [f"--column={role}={name}" for role, name in columns.items()]
    flags += [f"--set={key}={value}" for key, value in SETTINGS.items()]
    run_morrow(root, "init", ".", "--events", "source/orders", "--items", "source/items.csv", *flags)
    run_morrow(root, "run", "--date", "2024-03-21")
    run_morrow(root, "approve", 1, "--reason", "The first version")
    log_traffic(root, "2024-03-22")
    (root.parent / "forget.csv").write_text(f"user_id\n{FORGOTTEN_USER}\n", encoding="utf-8")
    run_morrow(root, "forget", "--users", root.parent / "forget.csv")
    write_orders(root, 21)
    run_morrow(root, "run", "--date", "2024-03-22")
    run_morrow(root, "approve", 2, "--reason", "Größere Warenkörbe")
    write_orders(root, 22)


def record_answers(root, output_directory):
    users = pl.DataFrame({"user_id": [*USERS[:20], "unknown"]})
    users.write_csv(output_directory / "users.csv")
    for version in (1, 2):
        arguments = ["--users", output_directory / "users.csv", "--k", 10, "--version", version]
        run_morrow(root, "recommend", *arguments, "--output", output_directory / f"lists-{version}.parquet")
    rows = users.join(pl.DataFrame({"item_id": [*ITEMS[::9], "unknown"]}), how="cross")
    recommender = Recommender.open(root)
    rows.hstack(recommender.predict(rows)).write_parquet(output_directory / "scores.parquet")
    recommender.page(USERS[0]).write_parquet(output_directory / "page.parquet")
    rows.with_columns(timestamp=pl.lit("2024-03-22 12:00")).write_csv(output_directory / "rows.csv")
    arguments = ["--rows", output_directory / "rows.csv", "--output", output_directory / "features.parquet"]
    run_morrow(root, "features", *arguments)
    (output_directory / "status.json").write_text(run_morrow(root, "status", "--json"), encoding="utf-8")
    audit = json.loads(run_morrow(root, "audit", 2, "--json"))
    (output_directory / "audit.json").write_text(json.dumps(audit) + "\n", encoding="utf-8")


def main(output_directory):
    os.environ.update(LOGNAME="approver", GIT_CONFIG_GLOBAL=os.devnull, GIT_CONFIG_SYSTEM=os.devnull)
    output_directory.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory, "workspace")
        create_workspace(root)
        record_answers(root, output_directory)
        with tarfile.open(output_directory / "workspace.tar.xz", "w:xz") as archive:
            archive.add(root, root.name)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
