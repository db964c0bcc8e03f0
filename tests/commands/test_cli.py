import pytest

from adderops import backends, cli


def test_info_describes_every_backend_and_names_the_one_in_use(capsys):
    cli.main(["info"])
    lines = [line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()]
    assert all([name, backends.load(name).describe()] in lines for name in backends.NAMES)
    assert ["cpu", "cpu"] in lines


def test_info_explains_a_bad_choice_of_backend(capsys, monkeypatch):
    monkeypatch.setenv("ADDEROPS_BACKEND", "abacus")
    cli.main(["info"])
    assert "unknown backend 'abacus'" in capsys.readouterr().out


def test_a_missing_command_gets_the_usage(capsys):
    with pytest.raises(SystemExit):
        cli.main([])
    assert "usage: adderops" in capsys.readouterr().err
