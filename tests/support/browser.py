"""Debian's Chromium and Firefox, for the tests of pages."""

import base64
import json
import re
import zlib
from contextlib import contextmanager, suppress

from tests.support.tools import missing, need

BROWSERS = ("chromium", "firefox")
_CHROMIUM_FLAGS = (
    "--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage",
    "--disable-background-networking", "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND",
)  # fmt: skip
_FIREFOX_PREFERENCES = {"network.dns.disabled": True, "dom.events.testing.asyncClipboard": True}
_WATCH = """() => {
    window.trouble = [];
    addEventListener("error", (event) => trouble.push(event.error?.stack + event.message));
    addEventListener("unhandledrejection", ({reason}) => trouble.push(reason + reason.stack));
    addEventListener("securitypolicyviolation", (event) => trouble.push(event.violatedDirective));
}"""


@contextmanager
def browser(name, dark=False):
    """Both drivers are named, so Selenium never looks for one to download."""
    try:
        from selenium import webdriver
    except ImportError:
        missing("selenium is not installed")
    if name == "chromium":
        options, service = webdriver.ChromeOptions(), webdriver.ChromeService(need("chromedriver"))
        options.binary_location, start = need("chromium"), webdriver.Chrome
        for flag in (*_CHROMIUM_FLAGS, *(["--force-dark-mode"] if dark else [])):
            options.add_argument(flag)
    else:
        options, service = webdriver.FirefoxOptions(), webdriver.FirefoxService(need("geckodriver"))
        options.binary_location, start = need("firefox-esr"), webdriver.Firefox
        options.add_argument("-headless")
        for key, value in (_FIREFOX_PREFERENCES | {"ui.systemUsesDarkTheme": int(dark)}).items():
            options.set_preference(key, value)
    options.enable_bidi = True
    with start(options, service) as driver:
        driver.script.add_preload_script(_WATCH)
        yield Page(driver)


class Page:
    """Clicks and keys are real input. Selectors are CSS."""

    def __init__(self, driver):
        self.driver, self.run = driver, driver.execute_script

    def open(self, path, fragment="", size=(1400, 800)):
        self.check()
        self.driver.get("about:blank")
        viewport = dict(zip(("width", "height"), size, strict=True))
        context = self.driver.current_window_handle
        self.driver.browsing_context.set_viewport(context=context, viewport=viewport)
        self.driver.get(path.as_uri() + fragment)
        self.until(lambda: self.count("body:not([aria-busy])"))
        self.check()
        return self

    def check(self):
        """The page raised no error, and asked for nothing that its policy forbids."""
        trouble = self.run("return window.trouble?.splice(0)")
        assert not trouble, trouble

    def until(self, holds):
        from selenium.webdriver.support.wait import WebDriverWait

        return WebDriverWait(self.driver, 60, 0.05).until(lambda _: holds())

    def each(self, selector, expression):
        """The expression's value for each element, which it calls `one`."""
        script = f"return [...document.querySelectorAll(arguments[0])].map((one) => {expression})"
        return self.run(script, selector)

    def count(self, selector):
        return len(self.each(selector, "0"))

    def texts(self, selector):
        return self.each(selector, "one.innerText ?? one.textContent")

    def text(self, selector):
        return self.texts(selector)[0]

    def rows(self, selector):
        return self.each(f"{selector} tr", "[...one.cells].map((cell) => cell.textContent)")

    def boxes(self, selector):
        return self.each(selector, "one.getBoundingClientRect().toJSON()")

    def middles(self, selector):
        return [(b["x"] + b["width"] / 2, b["y"] + b["height"] / 2) for b in self.boxes(selector)]

    def find(self, selector, text=""):
        found = self.driver.find_elements("css selector", selector)
        return next(one for one in found if text in one.get_property("textContent"))

    def click(self, selector, text=""):
        """The ladder replaces its rows as it scrolls, so one may go before it is clicked."""
        from selenium.common.exceptions import StaleElementReferenceException

        def clicked():
            with suppress(StaleElementReferenceException):
                self.find(selector, text).click()
                return True

        self.until(clicked)

    def press(self, *keys):
        """Each is some text, or the name of a key, as in `ENTER` or `SHIFT+ENTER`."""
        from selenium.webdriver import ActionChains, Keys

        actions = ActionChains(self.driver)
        for key in keys:
            if key.startswith("SHIFT+"):
                key = key.removeprefix("SHIFT+")
                actions.key_down(Keys.SHIFT).send_keys(getattr(Keys, key, key)).key_up(Keys.SHIFT)
            else:
                actions.send_keys(getattr(Keys, key, key))
        actions.perform()

    def point(self, *places, down=False):
        """Moves the mouse through these places. With `down`, that is a click or a drag."""
        from selenium.webdriver.common.actions.action_builder import ActionBuilder

        actions = ActionBuilder(self.driver, duration=0)
        for index, (x, y) in enumerate(places):
            actions.pointer_action.move_to_location(round(x), round(y)).pause(0.1)
            if down and not index:
                actions.pointer_action.pointer_down()
        if down:
            actions.pointer_action.pointer_up().pause(0.35)  # or the next would be a double click
        actions.perform()

    def copied(self, selector):
        """What a click on this button puts on the clipboard."""
        self.click(selector)
        self.until(lambda: self.text(selector) == "Copied")
        field = self.run("return document.body.appendChild(document.createElement('textarea'))")
        self.run("arguments[0].focus()", field)
        field.send_keys("\ue009v")
        pasted = field.get_property("value")
        self.run("arguments[0].remove()", field)
        return pasted


def unpacked(text):
    return zlib.decompress(base64.b64decode(text))


def page_data(html):
    """What a page holds, read without a browser."""
    return json.loads(unpacked(re.search(r'id="data"[^>]*>([^<]*)', html)[1]))
