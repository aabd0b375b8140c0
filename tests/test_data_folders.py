"""A real folder works at the first try: strays and keys are skipped and named, and tables are read rightly."""

import base64
import csv
import gzip
import json
import random
import sys
from collections import Counter

import pytest
from test_data import NUMBERED, build, trained_on
from test_data_files import read

from minitrain.config.config import gather
from minitrain.config.data import DataOptions
from minitrain.data import formats
from minitrain.data.corpus import prepare_evaluation
from minitrain.data.sources import open_sources
from minitrain.data.tokenizer import byte_tokenizer
from minitrain.messages import UserError

STORY = "".join(f"Line {number} of a story.\n" for number in range(300))
NOISE = base64.b64encode(random.Random(0).randbytes(90), b"ab").decode()
KEY = f"-----BEGIN RSA PRIVATE KEY-----\n{NOISE}\n-----END RSA PRIVATE KEY-----\n"


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


STRAYS = {
    "emma.regions.csv": "metadata.title,0,11\nchapter.text,53,15097,1\n",
    "package.json": '{"name": "x", "contributors": [{"name": "A"}]}',
    "dataset_info.json": '{"features": {"text": {"dtype": "string"}}}',
    "numbers.json": "[1, 2, 3]",
    "log.jsonl": '{"step": 1}\n{"step": 2}\n',
}


def test_stray_tables_are_skipped_and_named_also_from_the_cache(tmp_path, capsys):
    fill(tmp_path, STRAYS | {"emma.txt": STORY, "more.csv": "id,text\n1,A cell\n"})
    assert read(tmp_path) == [STORY, "A cell"]
    for _ in range(2):
        build(tmp_path)
        said = capsys.readouterr().err
        assert f"Skipped, with no text field: {', '.join(sorted(STRAYS))}" in said
        assert "Files: 1 .txt (6.19 kB), 1 .csv (17 B)" in said


@pytest.mark.parametrize(
    "files, cause",
    [
        ({"posts.jsonl": json.dumps({"body": STORY * 2}), "LICENSE": "Free"}, "`text_field`.*most of the folder"),
        ({"a.jsonl": '{"made": 2024}\n{"text": "a"}\n'}, "a.jsonl, line 1"),
        ({"a.csv": "Report,\nid,text\n1,a\n"}, "rows above the header"),
        ({"a.json": '[{"text": "cut sh'}, "not valid JSON"),
    ],
)
def test_a_table_that_may_be_the_data_is_not_skipped(tmp_path, files, cause):
    with pytest.raises(UserError, match=cause):
        read(fill(tmp_path, files | {"emma.txt": STORY}))


SECRETS = {
    "id_rsa": "anything",
    "keys/server.PEM": "anything",
    "prod.env": "HOST=db",
    "prod.env.gz": gzip.compress(b"HOST=db"),
    "credentials.csv": "text\nhunter2\n",
    "token.txt": NOISE,
    "backup.txt": STORY * 9 + KEY,
    "deploy.py": f"client = Client('ghp_{NOISE[:36]}')\n",
    "settings.py": "SECRET_KEY = 'not-for-you'\n",
    "database.yml": "user: app\r\npassword: correct-horse\r\n",
    "run.sh": "export DB_PASSWORD=hunter2\n",
    "notes.md": "Connect to postgres://app:hunter2@db/shop.\n",
}
INNOCENT = {
    "secret.txt": STORY,
    "env.py": "password = getpass()\nself.password = password\nEOS_TOKEN = '<eos>'\n",
    "guide.md": "A key starts with -----BEGIN PRIVATE KEY----- and is secret.\n",
    "template.yml": "password: ${PASSWORD}\nuse_secret: false\n",
}


def test_keys_and_credentials_are_skipped_and_named_unless_given_by_name(tmp_path, capsys):
    fill(tmp_path, SECRETS | INNOCENT)
    assert sorted(read(tmp_path)) == sorted(read(f"{tmp_path}/**/*")) == sorted(INNOCENT.values())
    build(tmp_path)
    assert f"Skipped, with keys or credentials: {', '.join(sorted(SECRETS))}" in capsys.readouterr().err
    assert read(tmp_path / "database.yml") == [SECRETS["database.yml"].replace("\r", "")]
    assert NOISE not in read(tmp_path / "backup.txt")[0]
    assert read({"path": tmp_path / "backup.txt", "keep_secrets": True}) == [SECRETS["backup.txt"]]
    assert read({"path": tmp_path / "keys", "keep_secrets": True}) == ["anything"]
    with pytest.raises(UserError, match=r"no text files.*credentials \(server.PEM\)"):
        read(tmp_path / "keys")


@pytest.mark.parametrize("keys", [["id_rsa", "backup.txt"], [*SECRETS]], ids=["few", "many"])
@pytest.mark.parametrize("options", [{}, {"limit": 9}])
def test_keys_in_a_glob_that_the_shell_expanded_are_skipped_and_named(tmp_path, capsys, keys, options):
    fill(tmp_path, SECRETS | INNOCENT)
    paths = [str(tmp_path / name) for name in [*keys, *INNOCENT]]
    sources = open_sources(paths, DataOptions.of(**options))
    assert [file.name for source in sources for file in source.inventory.files] == [*INNOCENT]
    assert f"Skipped, with keys or credentials: {', '.join(paths[: len(keys)])}\n" in capsys.readouterr().err


def test_keys_among_several_paths_are_read_only_with_settings_for_each(tmp_path):
    fill(tmp_path, SECRETS)
    paths = [tmp_path / "id_rsa", tmp_path / "prod.env"]
    with pytest.raises(UserError, match="only files with keys or credentials: .*id_rsa"):
        open_sources(paths, DataOptions())
    stored = [source.spec for source in open_sources(paths, DataOptions(weights=[1, 2]))]
    assert [source.name for source in open_sources(stored, DataOptions())] == ["id_rsa", "prod.env"]


def test_markup_and_utf_16_are_named(tmp_path, capsys):
    files = {"a.txt": STORY, "b.html": "<p>", "c.ipynb": "{}", "d.rtf": r"{\rtf1}", "e.log": "Hi".encode("utf-16")}
    build(fill(tmp_path, files))
    said = capsys.readouterr().err
    assert "`exclude` them: b.html, c.ipynb, d.rtf" in said and "Skipped, in UTF-16: e.log" in said


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_one_file_in_another_encoding_gets_a_remedy_of_its_own(tmp_path, encoding):
    fill(tmp_path, {"a.txt": "Zoë", "old.txt": ("Tea" if "-le" in encoding else "Café").encode(encoding)})
    with pytest.raises(UserError, match="old.txt.*Save this file as utf-8, or leave it out with `exclude`"):
        read(tmp_path)
    assert read(tmp_path, exclude="old.txt") == ["Zoë"]


@pytest.mark.parametrize(
    "name, content, encoding",
    [
        ("new.txt", "Zoë", "cp1252"),
        ("new.csv", "\ufefftext\nTea", "cp1252"),
        ("new.txt", "." * (formats.BLOCK - 1) + "ë", "latin-1"),
        ("new.jsonl", '{"text": "日本"}', "shift_jis"),
        ("new.txt", "Teas", "utf-16-le"),
    ],
    ids=range(5),
)
def test_an_encoding_that_would_garble_a_utf_8_file_is_refused(tmp_path, name, content, encoding):
    old = "日本" if encoding == "shift_jis" else "Café"
    fill(tmp_path, {name: content, "old/a.txt": old.encode(encoding), "old/b.txt": "Tea".encode(encoding)})
    for data in tmp_path, tmp_path / name:
        with pytest.raises(UserError, match=f"would garble: {name}. .*a source of its own"):
            read(data, encoding=encoding)
    sources = open_sources({"path": tmp_path / "old", "encoding": encoding}, DataOptions())
    assert list(sources[0].documents(Counter())) == [old, "Tea"]


def test_empty_files_are_named(tmp_path, capsys):
    empty = {"a.txt": "", "b.txt": "\ufeff", "c.csv": "id,text\n", "d.json": "[]", "e.txt.gz": gzip.compress(b"")}
    fill(tmp_path, empty | {f"story{number}.txt": f"{number} {STORY}" for number in range(4)})
    for data in tmp_path, sorted(tmp_path.iterdir()):
        build(data)
        assert f"Skipped, empty: {', '.join(empty)}" in capsys.readouterr().err


def test_exclude_takes_globs_in_every_way_of_naming_files(tmp_path, monkeypatch):
    names = ["a.txt", "b.HTML", "drafts/c.txt", "old/1/d.txt", "old/e.md"]
    books = fill(tmp_path / "books", {name: name for name in names})
    globs = ["*.html", "drafts/", "old/**/*.txt"]
    assert read(books, exclude=globs) == read(f"{books}/**/*.*", exclude=globs) == ["a.txt", "old/e.md"]
    assert read([books / "a.txt", books / "b.HTML"], exclude=globs) == ["a.txt"]
    monkeypatch.chdir(tmp_path)
    (source,) = open_sources({"path": "books", "exclude": "./books/old"}, DataOptions(exclude="*.html"))
    monkeypatch.chdir("/")
    assert read([json.loads(json.dumps(source.spec))]) == ["a.txt", "drafts/c.txt"]
    corpus = build(books, exclude=["old", "*.md"], valid=books / "old")
    assert (trained_on(corpus), corpus.validation["old"].bytes) == (names[:3], len("old/1/d.txt"))
    with pytest.raises(UserError, match="`exclude` leaves out local files"):
        read(NUMBERED, exclude="*.html")


def test_a_run_keeps_its_exclude_when_it_resumes(tmp_path, tiny, capsys):
    import minitrain

    books = fill(tmp_path / "books", {"a.txt": STORY, "b.html": "<p>"})
    minitrain.train(**tiny | {"data": books}, exclude="*.html", save_every=5, out=tmp_path / "run")
    fill(books, {"c.html": "<b>"})
    assert minitrain.train(resume_from=tmp_path / "run/checkpoints/step-000005", out=tmp_path / "again").finished
    assert "Skipped, excluded: b.html, c.html" in capsys.readouterr().err


@pytest.mark.parametrize(
    "content, texts",
    [
        ({"content": "A description", "data": [{"text": "a"}, {"text": "b"}]}, ["a", "b"]),
        ({"stories": [{"text": STORY}], "authors": [{"name": "A"}], "text": "About"}, [STORY]),
        ({"data": ["a", "b"]}, ["a", "b"]),
        ({"text": "a b", "segments": [{"text": "a"}, {"text": "b"}]}, ["a b"]),
        ({"text": "a", "labels": [{"start": 0}]}, ["a"]),
    ],
)
def test_a_wrapper_gives_its_records_and_a_record_its_text(tmp_path, content, texts):
    assert read(fill(tmp_path, {"a.json": json.dumps(content)})) == texts


@pytest.mark.parametrize("block", [1, 7, 50])
def test_a_wrapper_may_be_longer_than_any_record(tmp_path, monkeypatch, block):
    monkeypatch.setattr(formats, "RECORD_LIMIT", 100)
    monkeypatch.setattr(formats, "BLOCK", block)
    records = [{"text": text} for text in NUMBERED]
    wrapper = {"content": "About", "ids": list(range(999)), "none": [], "data": records, "version": 1234.5678}
    assert read(fill(tmp_path, {"a.json": json.dumps(wrapper, indent=1)})) == NUMBERED
    with pytest.raises(UserError, match=r"several lists of records \(train, test\)"):
        read(fill(tmp_path, {"a.json": json.dumps({"train": records, "test": records})}))


@pytest.mark.parametrize("texts", [['"It opens', "goes on", 'and closes"'], ['"Well," she said.', '"Yes"', "Plain"]])
def test_a_tsv_gives_its_rows_with_quoting_or_without(tmp_path, texts):
    rows = [("id", "text"), *enumerate(texts)]
    assert read(fill(tmp_path, {"a.tsv": "".join(f"{id}\t{text}\r\n" for id, text in rows)})) == texts
    with open(tmp_path / "a.tsv", "w", newline="") as file:
        csv.writer(file, delimiter="\t").writerows(rows)
    assert read(tmp_path) == texts


@pytest.mark.parametrize("texts", [['"It opens', "and never closes"], ['"Well," she said.', '"Yes"', "Plain"]])
def test_a_tsv_of_one_column_gives_its_rows_with_quoting_or_without(tmp_path, texts):
    assert read(fill(tmp_path, {"a.tsv": "\r\n".join(["text", *texts])})) == texts
    texts = [*texts, "two\nlines"]
    with open(tmp_path / "a.tsv", "w", newline="") as file:
        csv.writer(file, delimiter="\t").writerows([text] for text in ["text", *texts])
    assert read(tmp_path) == texts


def test_a_tsv_of_one_column_with_two_readings_is_refused(tmp_path):
    fill(tmp_path, {"a.tsv": 'text\n"It opens\ngoes on\nand closes"\n'})
    with pytest.raises(UserError, match="a.tsv, line 4.*one row or several.*`format`"):
        read(tmp_path)
    assert read(tmp_path, format="csv") == ["It opens\ngoes on\nand closes"]


def test_format_csv_settles_the_quoting(tmp_path):
    assert read(fill(tmp_path, {"a.tsv": 'id\ttext\n1\t"if a:\n\tb"\n'}), format="csv") == ["if a:\n\tb"]


@pytest.mark.parametrize(
    "name, text",
    [
        ("a.yaml", "data:\nsteps: 5"),
        ("a.yml", "data: null"),
        ("a.json", '{"data": null}'),
        ("a.yaml", "data: books\ninit-from: # to do"),
    ],
)
def test_an_option_without_a_value_is_not_the_default(tmp_path, name, text):
    with pytest.raises(UserError, match="no value"):
        gather(fill(tmp_path, {name: text}) / name, {})
    assert gather(fill(tmp_path, {"b.yaml": "window: null"}) / "b.yaml", {}) == {}


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"repeat": 9999999999999999}, "repeat must be at most"),
        ({"limit": 10**30}, "limit must be at most"),
        ({"limit": 10**400}, "limit is too large"),
        ({"shard_mb": 1e308}, "shard_mb must be at most"),
        ({"weights": [1, 1e-20]}, "1e-20 beside 1 is too small"),
        ({"weights": [1e308, 1e308]}, "weights must be at most"),
        ({"weights": [1, 1e-9], "repeat": 10**6}, "too many rows"),
    ],
)
def test_absurd_numbers_get_a_message(options, cause):
    with pytest.raises(UserError, match=cause):
        build([NUMBERED, NUMBERED[:50]], **options).stream(8, 0).rows(0, 1)


@pytest.mark.parametrize("source", [{"path": None}, {"path": [None]}, {"path": ""}])
def test_a_source_without_a_path_gets_a_message(source):
    with pytest.raises(UserError, match="`path`"):
        read([source])


@pytest.mark.parametrize("options", [{}, {"limit": 1}], ids=["as one source", "as many"])
def test_the_work_is_linear_in_the_files_that_are_named(tmp_path, options):
    files = [str(fill(tmp_path, {f"{number}.txt": "Words"}) / f"{number}.txt") for number in range(500)]

    def steps(paths, cache):
        events = []

        def trace(frame, event, argument):
            events.append(event)
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            open_sources(paths, DataOptions(cache_dir=tmp_path / cache, **options))
        finally:
            sys.settrace(before)
        return len(events)

    steps(files[:50], "first")  # fills Python's own caches
    assert steps(files, "all") < 10.2 * steps(files[:50], "few")


@pytest.mark.parametrize("damage", [lambda old: old[: len(old) // 2], lambda old: bytes(len(old)), None])
@pytest.mark.parametrize("checked", [0, 10**9], ids=["large", "small"])
def test_every_damaged_file_of_the_cache_is_rebuilt(tmp_path, monkeypatch, damage, checked):
    monkeypatch.setattr("minitrain.data.cache.ALWAYS_CHECKED", checked, raising=False)
    books = fill(tmp_path / "books", {"a.txt": STORY, "b.txt": STORY.upper()})

    def tokens():
        corpus = build(books, tokenizer="chars", cache_dir=tmp_path / "cache")
        return corpus.shards[0].tokens.tolist(), corpus.validation["books"].shard.tokens.tolist()

    expected = tokens()
    files = list(tmp_path.glob("cache/*/*"))
    assert "tokens.bin" in [file.name for file in files]
    for file in files:
        if damage:
            file.write_bytes(damage(file.read_bytes()))
        else:
            file.unlink()
        assert tokens() == expected, file


def test_evaluation_applies_or_refuses_every_option():
    def size(data=NUMBERED, **options):
        return prepare_evaluation(data, byte_tokenizer(), DataOptions(**options))["texts"].bytes

    assert (size(limit=3), size(min_length=19)) == (3 * 18, 90 * 19)
    for idle in ({"repeat": 2}, {"weights": 1}, {"valid_fraction": 0.1}, {"tokenizer": "chars"}, {"stop": "first"}):
        with pytest.raises(UserError, match="no effect on evaluation"):
            size(**idle)
    with pytest.raises(UserError, match="no effect on evaluation"):
        size({"data": NUMBERED, "repeat": 2})
    with pytest.raises(UserError, match="found no text"):
        size([{"text": "a"}], text_field="body")
