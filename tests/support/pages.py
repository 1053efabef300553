"""Using the service's page as a person does: with the mouse and the keyboard."""

import json

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
DESKTOP = {"width": 1280, "height": 720}
PHONE = {"width": 320, "height": 640}


def shows(page, selector, text):
    page.locator(selector).filter(has_text=text).first.wait_for()


def click(page, name, within="body"):
    page.locator(within).get_by_role("button", name=name, exact=True).click()


def follow(page, name, within="#cache"):
    page.locator(within).get_by_role("link", name=name, exact=True).first.click()


def fill(page, label, text):
    page.get_by_label(label).focus()
    page.keyboard.press("Control+A")
    page.keyboard.press("Delete")
    page.keyboard.type(text)


def sign_in(page, token="secret"):
    page.locator("#access").wait_for()  # it appears when the service asks for a token
    fill(page, "Token", token + "\n")


def paste(page, config):
    fill(page, "Config", "")
    page.keyboard.insert_text(config if isinstance(config, str) else json.dumps(config))


def build(page, config):
    paste(page, config)
    page.keyboard.press("Control+Enter")


def edited(page):
    return page.evaluate("ace.edit('editor').getValue()")


def marked(page):
    """The text under each mark."""
    return page.evaluate("""() => {
        const { session } = ace.edit("editor");
        const marks = Object.values(session.getMarkers()).filter(({ clazz }) => clazz === "wrong");
        return marks.map(({ range }) => session.getTextRange(range));
    }""")


def shown_manifest(page):
    shows(page, "#status", "of code")
    click(page, "Manifest")
    return json.loads(page.inner_text("#view"))


def is_in_view(page, selector):
    """Whether the element lies wholly in the window, with nothing on top of it."""
    return page.locator(selector).evaluate("""(element) => {
        const { left, right, top, bottom } = element.getBoundingClientRect();
        const isOnTop = element.contains(document.elementFromPoint((left + right) / 2, (top + bottom) / 2));
        return isOnTop && left >= 0 && top >= -1 && right <= innerWidth && bottom <= innerHeight + 1;
    }""")


def has_focus(page, selector):
    page.locator(f"{selector}:focus").wait_for()
    return is_in_view(page, f"{selector}:focus")


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")
