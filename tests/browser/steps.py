"""What a user does on the page, and where they look."""

from playwright.sync_api import expect

MARKUP = "<script>alert(1)</script><img src=x onerror=alert(2)>"
PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True, "color_scheme": "dark"}


def go(page, view):
    page.get_by_role("navigation").get_by_role("link", name=view).click()


def unlock(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def assert_no_markup(page):
    expect(page.locator("body script, main img, dialog img")).to_have_count(0)


def assert_fits_a_phone(page):
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["viewport"]["width"]


def row(page, id):
    return page.locator(f'tr[data-id="{id}"]')


def centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def is_uncovered(locator):
    return locator.evaluate(
        """it => [...it.getClientRects()].some(
            box => it.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2)))"""
    )
