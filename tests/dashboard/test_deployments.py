"""The dashboard among the programs that it is deployed with."""

import signal

import httpx
import pytest
from playwright.sync_api import expect

from duto.model.plan import FilterSpec
from tests.dashboard.seeding import card, record
from tests.docs.reader import only_block
from tests.project import Project, eventually
from tests.servers.postgres import Postgres
from tests.servers.web import Nginx, Prometheus


@pytest.mark.posix("SIGSTOP")
def test_behind_nginx_it_works_or_names_the_setting_and_never_looks_live_when_it_is_not(
    project, reach, new_page, own_servers
):
    record(project.app, [FilterSpec(name="work", pipe="in")])
    dashboard = project.spawn("dashboard", "0")
    upstream = str(reach(dashboard).base_url).rstrip("/")
    nginx = own_servers.start(
        Nginx,
        locations=f"""
            {only_block("docs/dashboard.md", "nginx").replace("http://127.0.0.1:8000", upstream)}
            location /plain/ {{ proxy_pass {upstream}/; }}
            location /portless/ {{ proxy_pass {upstream}/; proxy_set_header Host $host; }}
            location /bare {{ proxy_pass {upstream}/; proxy_set_header Host $http_host; }}
            location /kept {{ proxy_pass {upstream}; }}
            # Browsers send that header only to localhost and over TLS.
            location /far/ {{ proxy_pass {upstream}/; proxy_set_header Sec-Fetch-Site ""; }}
        """,
    )
    proxy, page = f"http://127.0.0.1:{nginx.port}", new_page()

    page.goto(f"{proxy}/kept/")
    expect(page.locator("body")).to_contain_text("end the address of proxy_pass with a slash")
    page.goto(f"{proxy}/far/")
    page.get_by_role("button", name="Pause").click()
    expect(page.locator("#toast")).to_contain_text("proxy_set_header Host $http_host;")
    for path, action, is_paused in (
        ("plain/", "Pause", True),
        ("portless/", "Resume", False),
        ("bare", "Pause", True),
        ("duto/", "Resume", False),
    ):
        page.goto(f"{proxy}/{path}")
        page.get_by_role("button", name=action).dblclick(delay=150)
        expect(page.get_by_role("button", name="Resume" if is_paused else "Pause")).to_be_enabled()
        assert project.app.status().filters["work"].paused is is_paused

    with httpx.Client(base_url=proxy, trust_env=False, timeout=60) as client:
        assert "duto_filter_paused" in client.get("/plain/metrics/").text
        rebound = {"Origin": "http://rebound.example", "Sec-Fetch-Site": "same-origin"}
        assert client.get("/plain/api/overview", headers=rebound).status_code == 403

    dashboard.send_signal(signal.SIGSTOP)
    expect(page.get_by_role("alert")).to_contain_text("This page is stale")
    dashboard.send_signal(signal.SIGCONT)
    expect(page.get_by_role("alert")).to_have_count(0)
    dashboard.stop()
    expect(page.get_by_role("alert")).to_contain_text("A proxy gave HTTP 502")
    expect(page.locator("body")).not_to_contain_text("<html>")


def test_the_page_and_prometheus_follow_postgres_through_a_restart(
    tmp_path, own_servers, reach, new_page, monkeypatch
):
    monkeypatch.setenv("DUTO_DASHBOARD_TOKEN", token := "sésame 100%")
    postgres = own_servers.start(Postgres, fsync="off")
    with Project(tmp_path, postgres.new_url()) as project:
        record(project.app, [FilterSpec(name="work", pipe="in")])
        project.send("in", range(7))
        link = reach(project.spawn("dashboard", "0")).base_url
        job = {
            "job_name": "duto",
            "authorization": {"credentials": token},
            "static_configs": [{"targets": [link.netloc.decode()]}],
        }
        prometheus = own_servers.start(Prometheus, job=job)

        def scraped(query):
            address = f"http://127.0.0.1:{prometheus.port}/api/v1/query"
            found = httpx.get(address, params={"query": query}, trust_env=False, timeout=60)
            return found.is_success and [r["value"][1] for r in found.json()["data"]["result"]]

        page = new_page()
        page.goto(str(link))
        expect(page.get_by_role("heading", name="This dashboard needs its token")).to_be_visible()
        page.get_by_label("Token").fill("a guess")
        page.keyboard.press("Enter")
        expect(page.locator("output")).to_have_text("That is not the token.")
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
        expect(card(page, "work")).to_be_visible()
        page.reload()
        expect(page.locator(".pipe b")).to_have_text("7")
        ready = 'duto_pipe_messages{pipe="in",state="ready"}'
        eventually(lambda: scraped(ready) == ["7"])

        postgres.stop()
        expect(page.get_by_role("alert")).to_contain_text("This page is stale")
        eventually(lambda: scraped("up") == ["0"])
        postgres.start()
        project.send("in", [7])
        expect(page.locator(".pipe b")).to_have_text("8")
        expect(page.get_by_role("alert")).to_have_count(0)
        eventually(lambda: scraped(ready) == ["8"])
